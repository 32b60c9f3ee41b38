"""What `score`, `embed` and the API give for a model with tasks of its own."""

import numpy as np
import pytest
import soundfile
import soxr
import torch

from sottovoce.api import Scorer, SottovoceError
from sottovoce.audio.features import extract
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.sources import AudioFile
from sottovoce.audio.windows import cut, levelled, window_starts
from sottovoce.methods.build import build_learner
from sottovoce.models.export import exported
from sottovoce.resolver import load_study
from tests.support.cli import sottovoce

TASKS = {
    "vhi": {"kind": "score", "range": [0, 120]},
    "depression": {"kind": "binary"},
    "emotion": {"kind": "classes", "classes": ["ANG", "SAD"]},
}
OTHERS = ["vhi", "emotion.ANG", "emotion.SAD", "unlike_training"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    study = load_study({"tasks": TASKS})
    trained = build_learner(study, study.task_names).model
    for weight in trained.state.parameters():
        weight.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    path = tmp_path_factory.mktemp("tasks") / "model.sottovoce"
    path.write_bytes(exported([trained], study, privacy={}, about={}))
    return path


@pytest.fixture
def clip(small_cohort):
    return small_cohort.participants[0].recordings[0].source.path


@pytest.fixture
def silence(tmp_path):
    soundfile.write(tmp_path / "silence.wav", np.zeros(32000), 16000)
    return tmp_path / "silence.wav"


def test_each_output_has_a_column_after_the_released_ones(model, clip, silence):
    spoken, silent = sottovoce("score", model, clip, silence).rows
    assert list(spoken) == ["path", "speech_seconds", "agitation", "depression", *OTHERS]
    assert (spoken["agitation"], 1 < float(spoken["vhi"]) < 120) == ("", True)
    assert float(spoken["emotion.ANG"]) + float(spoken["emotion.SAD"]) == pytest.approx(1, abs=1e-3)
    assert list(silent.values())[1:] == ["0.00", *[""] * 6]
    windows = sottovoce("score", model, clip, "--windows").rows
    assert list(windows[0]) == ["path", "start", "agitation", "depression", "code", *OTHERS]
    assert len(windows[0]["code"]) == 32
    assert np.mean([float(row["vhi"]) for row in windows]) == pytest.approx(float(spoken["vhi"]), abs=1e-3)


def test_a_participants_row_is_the_mean_of_their_recordings_with_speech(model, small_cohort, silence):
    first, second = (recording.source.path for recording in small_cohort.participants[0].recordings[1:3])
    listed = [(first, "=a"), (silence, "b"), (second, "=a"), (silence, "=a"), (first, "=a")]
    (manifest := silence.with_name("m.csv")).write_text(
        "path,participant\n" + "".join(f"{path},{person}\n" for path, person in listed)
    )
    spoke, silent = sottovoce("score", model, manifest, "--by", "participant").rows
    assert list(spoke) == ["participant", "recordings", "speech_seconds", "agitation", "depression", *OTHERS]
    assert (spoke["participant"], spoke["recordings"]) == ("'=a", "2")
    each = [float(row["vhi"]) for row in sottovoce("score", model, first, second).rows]
    assert each[0] != each[1] and float(spoke["vhi"]) == pytest.approx(np.mean(each), abs=1e-3)
    assert list(silent.values()) == ["b", "0", "0.00", *[""] * 6]


def test_rows_by_participant_need_a_manifest_that_names_them(model, clip, tmp_path):
    (manifest := tmp_path / "m.csv").write_text(f"path\n{clip}\n")
    for given in (clip, manifest):
        done = sottovoce("score", model, given, "--by", "participant")
        assert (done.status, done.out, "participant" in done.err) == (1, "", True)
    assert sottovoce("score", model, manifest, "--by", "participant", "--windows").status == 2


def test_embed_prints_the_encoders_mean_and_warns(model, clip, silence):
    done = sottovoce("embed", model, clip, silence)
    spoken, silent = (list(row.values())[1:] for row in done.rows)
    assert list(done.rows[0]) == ["path", *(f"e{index}" for index in range(128))]
    assert "identify people" in done.err and set(silent) == {""}
    features = extract(AudioFile(clip), front_end := FrontEnd())
    windows = levelled(cut(features.frames, window_starts(features.voiced, front_end), 96), front_end)
    expected = (
        build_learner(load_study(None), ["agitation"])
        .model.encoder(torch.from_numpy(windows))
        .embedding.mean(0)
    )
    np.testing.assert_allclose(np.array(spoken, float), expected, atol=0.15)  # the bundle's weights are INT8


def test_embed_code_prints_the_mean_of_the_codes_that_score_prints(model, clip, silence):
    done = sottovoce("embed", model, clip, silence, "--code")
    spoken, silent = (list(row.values())[1:] for row in done.rows)
    assert list(done.rows[0]) == ["path", *(f"c{index}" for index in range(32))]
    assert "No privacy guarantee" in done.err and set(silent) == {""}
    windows = sottovoce("score", model, clip, "--windows").rows
    levels = np.array([[(int(digit, 16) + 8) % 16 - 8 for digit in row["code"]] for row in windows])
    assert levels.any()
    np.testing.assert_allclose(np.array(spoken, float), levels.mean(axis=0), atol=1e-4)


def test_an_array_scores_as_its_file_does_in_any_usual_form(model, clip, tmp_path):
    scorer, (samples, rate) = Scorer(model), soundfile.read(clip)
    expected = scorer.score(clip)
    assert list(expected.scores) == ["vhi", "depression", "emotion.ANG", "emotion.SAD"]
    assert (expected.agitation, expected.depression) == (None, expected.scores["depression"])
    whole = soundfile.read(clip, dtype="int16")[0]
    for array in (samples, whole, samples[None], np.stack([samples, -samples], axis=1)):
        assert scorer.score(array, rate).scores == expected.scores
    soundfile.write(tmp_path / "fast.wav", fast := soxr.resample(samples, rate, 44_100), 44_100, "FLOAT")
    assert scorer.score(fast, 44_100).scores == scorer.score(tmp_path / "fast.wav").scores
    hiss = np.random.default_rng(0).normal(size=32_000)
    assert scorer.score(hiss, rate).scores == dict.fromkeys(expected.scores)


@pytest.mark.parametrize(
    ("array", "rate", "said"),
    [
        (np.ones(9000), None, "rate must be"),
        (np.ones(9000), 16, "rate must be"),
        (np.ones((300, 300)), 8000, "samples, channels"),
        (np.ones(9000, complex), 8000, "real numbers"),
        (np.full(9000, np.nan), 8000, "NaN"),
        (np.arange(10), 8000, "too short"),
        ("some.wav", 8000, "states its own rate"),
    ],
)
def test_a_wrong_array_is_refused(model, array, rate, said):
    with pytest.raises(SottovoceError, match=said):
        Scorer(model).score(array, rate)
