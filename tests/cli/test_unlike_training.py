"""`score` and the API flag input that is unlike a model's training data."""

import numpy as np
import pytest
import soundfile
from scipy import signal

from sottovoce import api
from sottovoce.methods.build import build_learner
from sottovoce.models.export import exported
from tests.support import vowels
from tests.support.cli import sottovoce
from tests.support.paths import EARLIEST

SPEECH = EARLIEST / "synthetic.flac"
STUDY = {"front_end": {"gate": "voice"}, "tasks": {"case": {"kind": "binary"}}}


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    """Running speech, a held vowel and a sawtooth wave."""
    folder = tmp_path_factory.mktemp("sounds")
    sawtooth = signal.sawtooth(2 * np.pi * 137 * np.arange(2 * vowels.RATE) / vowels.RATE)
    soundfile.write(folder / "vowel.wav", vowels.held(vowels.Voice(), seed=99), vowels.RATE)
    soundfile.write(folder / "sawtooth.wav", 0.3 * sawtooth, vowels.RATE)
    return [SPEECH, folder / "vowel.wav", folder / "sawtooth.wav"]


def untrained(path, gate, about):
    study = api.load_study(STUDY | {"front_end": {"gate": gate}})
    path.write_bytes(exported([build_learner(study, ["case"]).model], study, privacy={}, about=about))
    return path


@pytest.fixture(scope="module")
def vowel_model(tmp_path_factory):
    return untrained(tmp_path_factory.mktemp("model") / "m.sottovoce", "voice", {"sound_types": ["vowel"]})


def flags(done):
    return [row["unlike_training"] for row in done.rows]


def test_a_model_of_vowels_flags_speech_and_a_sawtooth_but_still_scores_them(vowel_model, sounds):
    done = sottovoce("score", vowel_model, *sounds)
    assert (done.status, flags(done)) == (0, ["1", "0", "1"])
    assert all(row["case"] for row in done.rows)
    assert f"{SPEECH}: it is mostly running speech, but the model is for held vowels" in done.err
    assert "vowel.wav" not in done.err
    assert "2 of 3 recordings" in done.err.splitlines()[-1]


def test_windows_carry_their_recordings_flag_and_a_person_counts_theirs(vowel_model, sounds, tmp_path):
    assert set(flags(sottovoce("score", vowel_model, SPEECH, "--windows"))) == {"1"}
    manifest = tmp_path / "manifest.csv"
    manifest.write_text("path,participant\n" + "".join(f"{path},a\n" for path in sounds))
    assert flags(sottovoce("score", vowel_model, manifest, "--by", "participant")) == ["2"]


def test_the_scorer_flags_and_warns(vowel_model, sounds):
    scorer = api.Scorer(vowel_model)
    assert scorer.score(sounds[1]).unlike_training is False
    assert scorer.score(vowels.backgrounds()["hiss"], vowels.RATE).unlike_training is None
    with pytest.warns(UserWarning, match="sawtooth.wav: it is mostly sound other than a voice"):
        assert scorer.score(sounds[2]).unlike_training is True


@pytest.mark.parametrize(
    ("gate", "about", "expected"),
    [
        ("voice", {}, ["0", "0", "1"]),
        ("voice", {"sound_types": 7}, ["0", "0", "1"]),
        ("none", {}, ["0", "0", "0"]),
        ("none", {"sound_types": ["speech", "a later type"]}, ["0", "1", "1"]),
    ],
)
def test_a_bundle_that_states_no_types_is_held_to_its_gate(sounds, tmp_path, gate, about, expected):
    assert flags(sottovoce("score", untrained(tmp_path / "m.sottovoce", gate, about), *sounds)) == expected


def test_the_first_releases_bundle_takes_speech_as_familiar():
    assert flags(sottovoce("score", EARLIEST / "run/model.sottovoce", SPEECH)) == ["0"]


@pytest.mark.slow
@pytest.mark.parametrize(("with_speech", "expected"), [(False, ["1", "0", "1"]), (True, ["0", "0", "1"])])
def test_a_study_learns_which_types_its_cohort_gave(sounds, tmp_path, with_speech, expected):
    lines = ["path,participant,case"]
    for person in range(6):
        soundfile.write(tmp_path / f"{person}.wav", vowels.held(vowels.Voice(), seed=person), vowels.RATE)
        lines.append(f"{person}.wav,{person},{person % 2}")
        if with_speech and person < 3:
            speech, rate = soundfile.read(SPEECH)
            soundfile.write(tmp_path / f"{person}-speech.wav", speech[person:], rate)  # copies would merge
            lines.append(f"{person}-speech.wav,{person},{person % 2}")
    (tmp_path / "manifest.csv").write_text("\n".join(lines))
    brief = {"sites": 1, "holdout": 0, "stages": [{"rounds": 1}], "privacy": {"epsilon": "inf"}}
    folder = api.simulate(api.load_study(STUDY | brief), tmp_path).save(tmp_path / "run")
    assert flags(sottovoce("score", folder / "model.sottovoce", *sounds)) == expected
