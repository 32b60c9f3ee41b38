"""A researcher's own tasks and attributes, through ``simulate``, ``evaluate`` and ``compare``."""

import csv
import itertools
import json
import re
import stat
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import recall_score, roc_auc_score

from sottovoce import api
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.runtime.bundle import load_bundle
from tests.support.browser import browser_page
from tests.support.cli import report_of, rewritten, sottovoce

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("brief_attackers")]
DRAWS_PLOTS = True

STUDY = {
    "tasks": {
        "ill": {"kind": "binary"},
        "strain": {"kind": "score", "range": [10, 50]},
        "manner": {"kind": "classes", "classes": ["calm", "<b>$tense$", "wild"]},
    },
    "attributes": {"smoker": {"classes": ["no", "=yes"]}},
    "stages": [{"rounds": 6, "objectives": {"task": 1}}],
    "privacy": {"epsilon": "inf"},
    "sites": 2,
    "holdout": 0.5,
    "seed": 0,
}
MANNERS = STUDY["tasks"]["manner"]["classes"]


def relabelled(row):
    number, level = int(row["participant"][-3:]), float(row["agitation"])
    return {name: row[name] for name in ("path", "participant", "session", "sex")} | {
        "ill": row["depression"],
        "strain": "" if number == 2 else 10 + 10 * level,
        "manner": MANNERS[min(2, int(level * 0.75))],
        "smoker": ["no", "=yes"][number // 3 % 2],
        "age": 30 + 35 * int(row["depression"]) + number % 7,
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("declared")
    rewritten(write_small_cohort(folder / "cohort", people=24), folder / "cohort/m.csv", change=relabelled)
    (folder / "s.yaml").write_text(json.dumps(STUDY))
    done = sottovoce(
        "simulate", folder / "s.yaml", "--corpus", folder / "cohort/m.csv", "--out", folder / "run"
    )
    assert done.status == 0, done.err
    return SimpleNamespace(
        **done._asdict(), inputs=folder, folder=folder / "run", report=report_of(folder / "run")
    )


def predictions(folder, task):
    with (folder / "predictions.csv").open(newline="") as file:
        return [row for row in csv.DictReader(file) if row["task"] == task]


def test_the_predictions_give_back_the_reports_figures(run):
    results, people = run.report["results"], {}
    for row in predictions(run.folder, "ill"):
        people.setdefault((row["participant"], int(row["label"])), []).append(float(row["score"]))
    truth, scores = [label for _, label in people], np.array([np.mean(each) for each in people.values()])
    (ill, *_), found = load_bundle(run.folder / "model.sottovoce").scorer.settings.task_list, results["ill"]
    assert found["task"]["threshold"] == ill.threshold and len(people) == found["people"]
    assert found["figures"]["model"]["auc"] == pytest.approx(roc_auc_score(truth, scores.round(9)))
    assert found["figures"]["model"]["sensitivity"] == pytest.approx(
        recall_score(truth, scores > ill.threshold)
    )
    errors = [float(r["score"]) - float(r["label"]) for r in predictions(run.folder, "strain") if r["label"]]
    assert results["strain"]["figures"]["model"]["rmse"] == pytest.approx(np.sqrt(np.mean(np.square(errors))))
    each = [predictions(run.folder, f"manner.{name}") for name in MANNERS]
    aucs = [
        roc_auc_score([int(r["label"]) for r in rows], [float(r["score"]) for r in rows]) for rows in each
    ]
    assert results["manner"]["figures"]["model"]["auc"] == pytest.approx(np.mean(aucs))


def test_only_the_predictions_name_people_and_only_their_owner_reads_them(run):
    naming = [p.name for p in run.folder.rglob("*.*") if re.search(rb"synthetic-0|\.wav", p.read_bytes())]
    assert naming == ["predictions.csv"]
    assert stat.S_IMODE((run.folder / "predictions.csv").stat().st_mode) == 0o600


def test_each_kind_has_its_plots_in_both_formats_and_its_lines_of_metrics(run):
    svg, png = ({path.stem for path in run.folder.glob(f"figures/*.{kind}")} for kind in ("svg", "png"))
    assert svg == png >= {"ill-roc", "strain-by-label", "manner-confusion", "leakage-attacks"}
    assert "Strain (synthetic data)" in (run.folder / "figures/strain-by-label.svg").read_text()
    lines = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    assert len({tuple(line) for line in lines}) == 1
    found = {(n["section"], n["task"], n["predictor"], n["group"], n["round"], n["metric"]): n for n in lines}
    assert len(found) == len(lines)
    auc = found["results", "manner", "model", None, None, "auc"]
    assert [auc["low"], auc["high"]] == run.report["results"]["manner"]["intervals"]["model"]["auc"]
    assert ("curves", "strain", "model", None, 5, "rmse") in found
    assert ("leakage", "smoker", "code", "clip", None, "balanced_accuracy") in found


def test_the_page_leads_with_the_confound_and_keeps_class_names_as_text(run):
    with browser_page(width=380) as seen:
        seen.page.goto((run.folder / "report.html").as_uri())
        text = seen.page.inner_text("body")
        assert (seen.errors, seen.scrolls_sideways()) == ([], False)
    assert text.index("Ill is confounded with age") < text.index("The cohort")
    assert "<b>$tense$" in text and "Smoker: =yes" in text and not {"nan", "None"} & set(text.split())
    assert re.search(r"model +auc \S+ +sensitivity \S+ +specificity", run.out) and "confounded" in run.out


def test_evaluate_takes_tasks_and_attributes_from_the_bundle_and_labels_from_a_table(run, tmp_path):
    audio = rewritten(run.inputs / "cohort/m.csv", tmp_path / "audio.csv", ["path", "participant"])
    with (run.inputs / "cohort/m.csv").open() as file:
        people = {f"{row['participant']},{row['ill']},{row['smoker']}" for row in csv.DictReader(file)}
    (tmp_path / "labels.csv").write_text("\n".join(["participant,ill,smoker", *sorted(people)]))
    flags = ["--labels", tmp_path / "labels.csv", "--no-conditions", "--out", tmp_path / "e"]
    done = sottovoce("evaluate", run.folder / "model.sottovoce", "--corpus", audio, *flags)
    assert done.status == 0, done.err
    report = report_of(tmp_path / "e")
    assert list(report["results"]) == ["ill"] and report["leakage"]["attacks"]["smoker"]["people"] == 24
    assert "people tested: 24" in done.out and "held out" not in done.out
    scores = {row["path"]: row["score"] for row in predictions(tmp_path / "e", "strain")}
    assert all(scores[row["path"]] == row["score"] for row in predictions(run.folder, "strain"))


def test_classes_are_measured_in_noise_where_some_recordings_lose_their_speech(run, tmp_path):
    lines = (run.inputs / "cohort/m.csv").read_text().splitlines()
    (tmp_path / "few.csv").write_text("\n".join(lines[:33]))
    flags = ["--corpus", tmp_path / "few.csv", "--snr", -30, "--out", tmp_path / "e"]
    assert sottovoce("evaluate", run.folder / "model.sottovoce", *flags).status == 0
    clean, drowned, telephone = report_of(tmp_path / "e")["conditions"]["each"]
    assert drowned["coverage"] < 1 == clean["coverage"]
    assert telephone["tasks"]["manner"]["figures"]["balanced_accuracy"]["value"] is not None


def test_the_api_gives_the_predictions_and_a_label_that_varies_in_a_visit_is_warned_of(
    small_manifest, tmp_path
):
    turns = itertools.cycle([0, 1])
    manifest = rewritten(
        small_manifest,
        tmp_path / "m.csv",
        change=lambda r: r | {"loud": next(turns), "session": ""},
    )
    study = {"tasks": {"loud": {"kind": "binary"}}, "stages": [{"rounds": 1}], "sites": 1, "holdout": 0.25}
    done = api.simulate(api.load_study(study), manifest)
    saved = predictions(done.save(tmp_path / "run"), "loud")
    assert [{key: str(value) for key, value in row.items()} for row in done.predictions] == saved != []
    assert any("per: recording" in warning for warning in done.report["warnings"])


@pytest.mark.parametrize(
    ("task", "rows", "shown"),
    [
        ("manner", ["{name: Study}", "{name: V, baseline: vq}"], ["auc", "balanced_accuracy"]),
        (
            "ill",
            ["{name: L, baseline: linear-head}"],
            ["auc", "sensitivity", "specificity", "spearman"],
        ),
        ("strain", ["{name: F, baseline: prosody-forest}"], ["auc", "spearman"]),
    ],
)
def test_compare_takes_any_task(run, tmp_path, task, rows, shown):
    settings = "folds: 2\ntransformer: no\ncolumns: [auc, spearman, smoker_accuracy]"
    (tmp_path / "c.yaml").write_text(f"{settings}\nvariants: [{', '.join(rows)}]")
    flags = [
        "--study",
        run.inputs / "s.yaml",
        "--corpus",
        run.inputs / "cohort/m.csv",
        "--out",
        tmp_path / "c",
    ]
    done = sottovoce("compare", tmp_path / "c.yaml", "--task", task, *flags)
    assert done.status == 0, done.err
    report = report_of(tmp_path / "c")
    assert report["shown"] == [*shown, "smoker_accuracy"]
    assert all(
        row["figures"][name]["value"] is not None for row in report["variants"] for name in report["shown"]
    )
    assert report["variants"][-1]["figures"]["auc"]["value"] > 0.55  # twelve people teach it little
