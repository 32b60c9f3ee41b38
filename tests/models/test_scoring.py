"""What `score`, `embed` and the API give for a model with tasks of its own."""

import numpy as np
import pytest
import soundfile
import torch

from sottovoce.methods.build import build_learner
from sottovoce.models.shipping import exported
from sottovoce.study.load import load_study
from tests.cli.conftest import sottovoce

TASKS = {
    "vhi": {"kind": "score", "range": [0, 120]},
    "depression": {"kind": "binary"},
    "emotion": {"kind": "classes", "classes": ["ANG", "SAD"]},
}
OTHERS = ["vhi", "emotion.ANG", "emotion.SAD"]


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
    assert list(silent.values())[1:] == ["0.00", *[""] * 5]
    windows = sottovoce("score", model, clip, "--windows").rows
    assert list(windows[0]) == ["path", "start", "agitation", "depression", "code", *OTHERS]
    assert len(windows[0]["code"]) == 32
    assert np.mean([float(row["vhi"]) for row in windows]) == pytest.approx(float(spoken["vhi"]), abs=1e-3)
