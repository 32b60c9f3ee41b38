import io
import itertools
import shutil
import sys

import numpy as np
import pytest

from sottovoce.edge.folder import Folder
from sottovoce.edge.microphone import Microphone
from sottovoce.edge.onboarding import OnboardingRecording, agitated, encode_recording, load_onboarding
from sottovoce.edge.wearer import WearerProfile
from sottovoce.runtime.bundle import load_bundle
from tests.support.cli import sottovoce
from tests.support.devices import voice, wav


@pytest.fixture
def onboard(models, tmp_path):
    def run(*arguments, model="first"):
        return sottovoce(
            "edge", "onboard", "--model", models[model], "--state", tmp_path / "device", *arguments
        )

    return run


def stored(state, model):
    bundle = load_bundle(model)
    return bundle.scorer, load_onboarding(Folder(state)).recordings[bundle.encoder_digest]


def test_the_profile_is_128_bytes_and_one_odd_recording_hardly_moves_it(state, models):
    scorer, own = stored(state, models["first"])
    wearer, odd = WearerProfile.of(scorer, own), -own[2]
    assert wearer.profile.nbytes == 128
    assert wearer.distance(WearerProfile.of(scorer, [*own[:2], odd]).profile) < 0.2
    assert wearer.distance(WearerProfile.of(scorer, [odd]).profile) > 0.5


def test_only_its_owner_can_read_the_folder(state):
    assert [path.stat().st_mode & 0o077 for path in (state, *state.iterdir())] == [0, 0]


def test_two_second_clips_are_enough(onboard, tmp_path):
    done = onboard(*(wav(tmp_path / f"{take}.wav", voice(0, take, seconds=2)) for take in range(3)))
    assert (done.status, done.err) == (0, "")


@pytest.mark.parametrize(
    ("sound", "reason"),
    [
        (lambda: voice(4), "sounds agitated"),
        (lambda: voice()[:16_000], "too short"),
        (lambda: np.random.default_rng(0).normal(0, 0.1, 80_000), "too little speech"),
        (lambda: np.zeros(80_000), "silent"),
    ],
)
def test_a_bad_recording_is_named_and_changes_nothing(state, onboard, recordings, tmp_path, sound, reason):
    before, bad = Folder(state).onboarding.read_bytes(), wav(tmp_path / "bad.wav", sound())
    done = onboard(*recordings[:2], bad)
    assert done.status == 1
    assert f"Rejected {bad}: it" in done.err
    assert reason in done.err
    assert Folder(state).onboarding.read_bytes() == before


@pytest.mark.parametrize(
    ("scores", "pitch", "refused"),
    [
        ([2.2, 2.0, 2.4], 190, [False] * 3),  # a bright microphone
        ([0.5, 0.4, 0.6], 400, [False] * 3),  # a child
        ([2.2, 2.0, 2.4], 330, [True] * 3),
        ([3.3, 3.1, 3.5], 190, [True] * 3),
        ([0.5, 2.0, 0.6], 150, [False] * 3),  # a lively sentence
        ([0.5, 2.0, 0.6], 330, [False, True, False]),
        ([0.5, 2.6, 0.6], 150, [False, True, False]),
    ],
)
def test_a_high_score_is_refused_only_if_the_pitch_or_the_other_takes_bear_it_out(
    models, scores, pitch, refused
):
    takes, model = (
        [OnboardingRecording({}, score, pitch, 20) for score in scores],
        load_bundle(models["first"]),
    )
    assert [bool(agitated(take, takes, model)) for take in takes] == refused


def test_a_fourth_recording_replaces_a_rejected_one(state, onboard, recordings, tmp_path):
    before = Folder(state).onboarding.read_bytes()
    done = onboard(wav(tmp_path / "angry.wav", voice(4)), recordings[0].parent)
    assert (done.status, Folder(state).onboarding.read_bytes()) == (0, before)


def test_one_file_three_times_is_not_three_recordings(onboard, recordings):
    assert "given twice" in onboard(*recordings[:1] * 3).err


def test_a_clinician_can_accept_a_voice_that_scores_high(onboard, recordings, tmp_path):
    assert onboard("--accept-agitated", *recordings[:2], wav(tmp_path / "loud.wav", voice(4))).status == 0


def test_a_synthetic_model_gets_a_warning_and_its_scale_is_not_trusted(onboard, recordings):
    done = onboard(*recordings, model="synthetic")
    assert (done.status, "synthetic" in done.err) == (0, True)
    assert "baseline is 2." in done.out


def test_a_model_with_no_agitation_head_is_refused(onboard, recordings):
    assert "has no agitation head" in onboard(*recordings, model="depression").err


def test_guided_onboarding_asks_again_for_what_it_rejects(onboard, monkeypatch):
    heard = iter([voice(0, 0), voice(4), np.zeros(80_000, np.float32), voice(0, 1), voice(0, 2)])
    monkeypatch.setattr(Microphone, "recording", lambda self, ticks: [next(heard)])
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n" * 5))
    done = onboard()
    assert done.status == 0, done.err
    assert [done.err.count(f"Recording {number} of 3") for number in (1, 2, 3)] == [1, 3, 1]
    assert "sounds agitated" in done.err


def test_guided_onboarding_gives_up_in_the_end(onboard, monkeypatch, tmp_path):
    monkeypatch.setattr(Microphone, "recording", lambda self, ticks: [np.zeros(80_000, np.float32)])
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n" * 20))
    assert "Nothing was changed" in onboard().err
    assert not (tmp_path / "device").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is damaged"),
        (lambda data: data[:-9], "is damaged"),
        (lambda data: data[:-4] + bytes(4), "is damaged"),
        (lambda data: data.replace(b'version\\": 1', b'version\\": 2'), "newer Sottovoce (format version 2)"),
    ],
)
def test_a_damaged_or_newer_onboarding_is_refused(state, models, recordings, damage, message):
    path = Folder(state).onboarding
    path.write_bytes(damage(path.read_bytes()))
    done = sottovoce("edge", "run", "--model", models["first"], "--state", state, "--input", recordings[0])
    assert (done.status, message in done.err) == (1, True)
    assert message in sottovoce("edge", "status", "--state", state).out


def test_without_a_model_it_says_how_to_get_one(state, recordings):
    shutil.rmtree(state)
    assert "Give --model, or enrol" in sottovoce("edge", "onboard", "--state", state, *recordings).err


def test_a_recording_is_read_no_further_than_the_limit(models):
    ticks = itertools.chain([voice()], itertools.repeat(np.zeros(80_000, np.float32), 99))
    encode_recording(ticks, [load_bundle(models["first"])])
    assert len(list(ticks)) == 40
