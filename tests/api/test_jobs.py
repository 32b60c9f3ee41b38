"""The API's jobs give what their commands do."""

import io
import json
from dataclasses import replace

import pandas as pd
import pytest

from sottovoce import api
from tests.support.cli import sottovoce
from tests.support.paths import EARLIEST

pytestmark = [pytest.mark.usefixtures("brief_attackers"), pytest.mark.filterwarnings("ignore::UserWarning")]

MODEL = EARLIEST / "run/model.sottovoce"
STUDY = {
    "name": "<b>$x$</b>",
    "tasks": {"case": {"kind": "binary", "column": "depression"}},
    "sites": 2,
    "privacy": {"epsilon": 8},
    "stages": [{"rounds": 2}],
    "report_by": ["session"],
}


@pytest.fixture(scope="module")
def frame(small_manifest):
    table = pd.read_csv(small_manifest)
    return table.assign(path=[small_manifest.parent / path for path in table.path])


@pytest.fixture(scope="module")
def run(frame, brief_attackers):
    return api.simulate(STUDY, frame, folds=2, private_report=True)


@pytest.fixture(scope="module")
def folder(run, tmp_path_factory):
    return run.save(tmp_path_factory.mktemp("api") / "run")


@pytest.mark.slow
def test_folds_test_everyone_and_the_dataframes_match_the_saved_files(run, folder, frame):
    predictions = run.predictions_frame
    assert sorted(predictions.path) == sorted(map(str, frame.path))
    assert predictions.to_dict("records") == run.predictions
    assert set(predictions.fold) == {"1", "2"}
    pd.testing.assert_frame_equal(pd.read_csv(folder / "predictions.csv", dtype={"fold": str}), predictions)
    assert {f"{name}.csv" for name in run.tables} == {path.name for path in (folder / "tables").iterdir()}
    auc = run.report["results"]["case"]["figures"]["model"]["auc"]
    assert run.tables["case-figures"].loc["AUC", "This model"] == pytest.approx(auc, abs=1e-4)
    metrics = run.metrics_frame.query("section == 'results' and predictor == 'model' and metric == 'auc'")
    assert metrics.value.item() == auc
    assert run.private_report == json.loads((folder / "private-report.json").read_text())
    assert "2-fold cross-validation" in run.methods


@pytest.mark.slow
def test_a_saved_study_loads_again_and_a_folder_is_not_overwritten(run, folder):
    assert api.load_study(folder / "study.yaml").tasks == api.load_study(STUDY).tasks
    with pytest.raises(api.SottovoceError, match="already exists"):
        run.save(folder)


@pytest.mark.slow
def test_a_run_shows_a_short_summary_in_which_text_stays_text(run):
    assert len(repr(run)) < 100
    assert "Does the model work?" in run.summary
    page = replace(run, report=run.report | {"warnings": ["<script>"]})._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page
    assert "not a private release" in page and len(page) < 4000


@pytest.mark.slow
def test_an_evaluation_gives_the_commands_figures_and_leaves_a_model_in_its_folder(
    run, small_manifest, tmp_path
):
    folder = run.save(tmp_path / "run")
    evaluation = api.evaluate(run, small_manifest, conditions=False)
    options = ["--corpus", small_manifest, "--no-conditions", "--json", "--out", tmp_path / "command"]
    printed = json.loads(sottovoce("evaluate", folder / "model.sottovoce", *options).out)
    assert evaluation.report["results"]["case"]["figures"] == printed["results"]["case"]["figures"]
    assert "flatter" in evaluation.summary
    assert (evaluation.save(folder, overwrite=True) / "model.sottovoce").exists()
    with pytest.raises(api.SottovoceError, match="has no model"):
        api.Scorer(evaluation)


@pytest.mark.slow
def test_a_comparison_gives_its_table(frame, tmp_path):
    variants = [{"name": "<i>study</i>"}, {"name": "loudness", "baseline": "loudness"}]
    comparison = api.compare({"variants": variants, "transformer": False}, frame, study=STUDY, folds=2)
    saved = pd.read_csv(comparison.save(tmp_path / "out") / "table.csv", index_col="variant")
    assert list(comparison.table.index) == ["<i>study</i>", "loudness"]
    assert list(comparison.table.auc) == pytest.approx(list(saved.auc), abs=1e-4)
    assert "&lt;i&gt;study" in comparison._repr_html_()


@pytest.mark.parametrize(
    ("command", "options", "flags"),
    [
        ("score", {}, []),
        ("score", {"by": "window"}, ["--windows"]),
        ("score", {"by": "participant"}, ["--by", "participant"]),
        ("embed", {}, []),
    ],
)
def test_scores_and_embeddings_are_what_the_commands_print(frame, tmp_path, command, options, flags):
    some = frame[3:5]
    some.to_csv(tmp_path / "some.csv", index=False)
    printed = pd.read_csv(io.StringIO(sottovoce(command, MODEL, tmp_path / "some.csv", *flags).out))
    returned = getattr(api, command)(MODEL, some, **options)
    pd.testing.assert_frame_equal(returned, printed, atol=0.005)


def test_skipped_recordings_are_nan_and_give_one_short_warning(tmp_path):
    paths = [EARLIEST / "synthetic.flac", *(tmp_path / f"{number}.wav" for number in range(30))]
    with pytest.warns(UserWarning, match="Skipped 30 of 31") as caught:
        scores = api.score(MODEL, paths)
    assert len(caught) == 1 and len(str(caught[0].message).splitlines()) < 10
    assert scores.agitation.isna().tolist() == [False] + [True] * 30
    assert sum("Skipped" in line for line in scores.attrs["warnings"]) == 31


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: api.load_study({"privacy": {"epsilonn": 1}}), r"privacy\.epsilonn.*epsilon"),
        (lambda: api.simulate(STUDY, folds=1), "from 2 to 20"),
        (lambda: api.simulate(STUDY, pd.DataFrame()), "has no column 'path'"),
        (lambda: api.score(MODEL, "a.wav", by="site"), "recording, participant, window"),
        (lambda: api.compare({"varients": []}), "variants"),
    ],
)
def test_a_mistake_is_named(call, said):
    with pytest.raises(api.SottovoceError, match=said):
        call()
