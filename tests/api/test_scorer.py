import io
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from sottovoce import api
from sottovoce.methods.build import build_learner
from sottovoce.models.export import exported
from sottovoce.runtime.bundle import bundle_bytes, unpack
from sottovoce.tasks import Calibration
from tests.support.cli import sottovoce
from tests.support.paths import EARLIEST


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    """An untrained model, whose scores are all in the middle. Two of its binary tasks are calibrated."""
    binary = {name: {"kind": "binary"} for name in ("common", "rare", "swamped")}
    vhi = {"kind": "score", "range": [0, 120], "cutoff": 30}
    study = api.load_study(
        {"tasks": binary | {"vhi": vhi, "mood": {"kind": "classes", "classes": ["a", "b"]}}}
    )
    data = exported([build_learner(study, study.task_names).model], study, privacy={}, about={})
    packed = unpack(io.BytesIO(data), "")
    calibrations = {"common": Calibration(threshold=0.9), "rare": Calibration(threshold=0.1)}
    tasks = tuple(
        replace(task, calibration=calibrations.get(task.name)) for task in packed.settings.task_list
    )
    settings = replace(packed.settings, task_list=tasks)
    path = tmp_path_factory.mktemp("scorer") / "model.sottovoce"
    path.write_bytes(bundle_bytes(packed.members, packed.front_end, settings, privacy={}, about={}))
    return api.Scorer(path)


def test_each_task_has_its_threshold_and_its_decision(scorer):
    assert scorer.thresholds == {"common": 0.9, "rare": 0.1, "swamped": None, "vhi": 30, "mood": None}
    score = scorer.score(EARLIEST / "synthetic.flac")
    likeliest = max(score["mood"], key=score["mood"].get)
    assert score.decisions == {"common": False, "rare": True, "swamped": None, "vhi": True, "mood": likeliest}
    hiss = np.random.default_rng(0).normal(size=32_000)
    assert set(scorer.score(hiss, 16_000).decisions.values()) == {None}


def test_a_score_is_reached_by_its_tasks_name(scorer):
    score = pickle.loads(pickle.dumps(scorer.score(EARLIEST / "synthetic.flac")))  # as a worker returns it
    assert score.vhi == score["vhi"] == score.scores["vhi"]
    assert score.mood == {"a": score["mood.a"], "b": score["mood.b"]}
    assert not hasattr(score, "vih")
    with pytest.raises(KeyError, match="Its tasks are: common"):
        score["vih"]


def test_it_scores_as_the_command_does():
    model = EARLIEST / "run/model.sottovoce"
    score = api.Scorer(model).score(EARLIEST / "synthetic.flac")
    (row,) = sottovoce("score", model, EARLIEST / "synthetic.flac").rows
    assert score.agitation == pytest.approx(float(row["agitation"]), abs=1e-3)
    assert score.codes.shape == (len(score.starts), 32)


def test_audio_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(api.SottovoceError, match=r"absent\.wav"):
        api.Scorer(EARLIEST / "run/model.sottovoce").score(tmp_path / "absent.wav")


def test_scoring_loads_neither_torch_nor_pandas():
    script = (
        "import sys; from sottovoce.api import Scorer; "
        "print(Scorer('run/model.sottovoce').score('synthetic.flac').agitation, "
        "'torch' in sys.modules or 'pandas' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=EARLIEST, capture_output=True, text=True, check=True
    )
    assert done.stdout.startswith("2.6") and done.stdout.endswith("False\n")


def test_an_array_loses_its_dc_offset_as_a_file_does(tmp_path):
    samples, rate = soundfile.read(EARLIEST / "synthetic.flac", dtype="float32")
    soundfile.write(path := tmp_path / "offset.wav", samples + 0.5, rate, "FLOAT")
    scorer = api.Scorer(EARLIEST / "run/model.sottovoce")
    array, file = scorer.score(samples + 0.5, rate), scorer.score(path)
    assert array.scores == file.scores and np.array_equal(array.codes, file.codes)
    assert array.agitation == pytest.approx(scorer.score(samples, rate).agitation, abs=0.02)


@pytest.mark.parametrize(
    ("shape", "rate", "said"),
    [(9000, 1999, "2,000 to"), (9000, 768_001, "to 768,000"), ((9000, 65), 16_000, "65"), (9, 8000, "short")],
)
def test_an_array_past_a_limit_is_refused(shape, rate, said):
    with pytest.raises(api.SottovoceError, match=said):
        api.Scorer(EARLIEST / "run/model.sottovoce").score(np.ones(shape), rate)
