import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sottovoce import api
from tests.support.cli import sottovoce

FIRST = Path(__file__).parents[1] / "migrations" / "0.1"


def test_a_study_runs_saves_and_scores_as_the_commands_do(small_manifest, tmp_path):
    settings = {"sites": 2, "holdout": 0, "model": {"backbone": "compact"}, "stages": [{"rounds": 2}]}
    study = api.load_study(settings | {"privacy": {"epsilon": 8, "aggregation": "local"}})
    run = api.simulate(study, small_manifest)
    assert run.report["privacy"]["epsilon"] == pytest.approx(8, abs=0.01)
    folder = run.save(tmp_path / "run")
    assert api.load_study(folder / "study.yaml") == study
    with pytest.raises(api.SottovoceError, match="already exists"):
        run.save(folder)
    score = api.Scorer(folder / "model.sottovoce").score(FIRST / "synthetic.flac")
    (row,) = sottovoce("score", folder / "model.sottovoce", FIRST / "synthetic.flac").rows
    assert score.agitation == pytest.approx(float(row["agitation"]), abs=1e-3)
    assert score.codes.shape == (len(score.starts), 32)


def test_a_mistake_in_a_study_is_named():
    with pytest.raises(api.SottovoceError, match=r"privacy\.epsilonn.*epsilon"):
        api.load_study({"privacy": {"epsilonn": 1}})


def test_audio_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(api.SottovoceError, match=r"absent\.wav"):
        api.Scorer(FIRST / "run/model.sottovoce").score(tmp_path / "absent.wav")


def test_scoring_loads_no_training_library():
    script = (
        "import sys; from sottovoce.api import Scorer; "
        "print(Scorer('run/model.sottovoce').score('synthetic.flac').agitation, 'torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=FIRST, capture_output=True, text=True, check=True
    )
    assert done.stdout.startswith("2.6") and done.stdout.endswith("False\n")


def test_an_array_loses_its_dc_offset_as_a_file_does(tmp_path):
    samples, rate = soundfile.read(FIRST / "synthetic.flac", dtype="float32")
    soundfile.write(path := tmp_path / "offset.wav", samples + 0.5, rate, "FLOAT")
    scorer = api.Scorer(FIRST / "run/model.sottovoce")
    array, file = scorer.score(samples + 0.5, rate), scorer.score(path)
    assert array.scores == file.scores and np.array_equal(array.codes, file.codes)
    assert array.agitation == pytest.approx(scorer.score(samples, rate).agitation, abs=0.02)


@pytest.mark.parametrize(
    ("shape", "rate", "said"),
    [(9000, 1999, "2,000 to"), (9000, 768_001, "to 768,000"), ((9000, 65), 16_000, "65"), (9, 8000, "short")],
)
def test_an_array_past_a_limit_is_refused(shape, rate, said):
    with pytest.raises(api.SottovoceError, match=said):
        api.Scorer(FIRST / "run/model.sottovoce").score(np.ones(shape), rate)
