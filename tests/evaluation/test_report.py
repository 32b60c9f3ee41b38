"""The report, the model card and ``evaluate``, from the command line to the browser."""

import csv
import io
import json
import re
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.sources import AudioFile
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import find_speech
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.evaluation.conditions import Degraded, telephone
from sottovoce.evaluation.dataset import Dataset
from sottovoce.evaluation.private.figures import private_figures
from sottovoce.evaluation.private.tables import plain_design
from sottovoce.evaluation.report import report_html, report_json, study_files
from sottovoce.evaluation.summary import printed
from sottovoce.models.inputs.mel import Mel
from sottovoce.progress import SILENT
from sottovoce.runtime.bundle import load_bundle
from sottovoce.simulations.simulate import simulate
from sottovoce.study.schema import Study
from sottovoce.tasks import DEPRESSION, DataSpec
from tests.support.audio import write
from tests.support.browser import browser_page
from tests.support.cli import report_of, rewritten, sottovoce

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("brief_attackers")]
DRAWS_PLOTS = True

HOSTILE = "<img src=//x.invalid/a onerror=alert(1)>$\\frac{" + "w" * 60
QUICK = {"rounds": 3, "objectives": {"task": 1}}


def number_of(row):
    return int(row["participant"][-3:])


def members(bundle):
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        return json.loads(archive.read("manifest.json")), archive.read("MODEL_CARD.md").decode()


def only(manifest, path, keep, columns=None):
    header, *lines = rewritten(manifest, path, columns).read_text().splitlines(keepends=True)
    rows = csv.DictReader([header, *lines])
    path.write_text(header + "".join(line for line, row in zip(lines, rows, strict=True) if keep(row)))
    return path


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    return rewritten(
        write_small_cohort(folder / "cohort", people=24),
        folder / "cohort" / "sited.csv",
        change=lambda row: row | {"site": HOSTILE if number_of(row) <= 12 else "west"},
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory, manifest):
    folder = tmp_path_factory.mktemp("run")
    study = {"name": HOSTILE[:40], "stages": [QUICK | {"rounds": 10}], "seed": 0, "holdout": 0.5}
    (folder / "s.yaml").write_text(json.dumps(study))
    done = sottovoce(
        "simulate", folder / "s.yaml", "--corpus", manifest, "--epsilon", "inf", "--out", folder / "run"
    )
    assert done.status == 0, done.err
    return folder / "run"


@pytest.fixture
def evaluate(run, tmp_path):
    def evaluate(corpus, *flags):
        done = sottovoce(
            "evaluate", run / "model.sottovoce", "--corpus", corpus, "--out", tmp_path / "e", *flags
        )
        return SimpleNamespace(**done._asdict(), report=None if done.status else report_of(tmp_path / "e"))

    return evaluate


def test_the_report_sets_the_model_beside_every_alternative(run):
    report = report_of(run)
    result = report["results"]["agitation"]
    assert list(result["figures"]) == ["model", "loudness", "constant", "public_start", "pooled_no_dp"]
    assert [site["name"] for site in result["sites_alone"]] == [HOSTILE, "west"]
    low, high = result["intervals"]["model"]["rmse"]
    assert low < result["figures"]["model"]["rmse"] < high
    curve = report["curves"]["agitation"]
    assert [point["round"] for point in curve] == list(range(10))
    assert curve[0]["rmse"] == pytest.approx(result["figures"]["public_start"]["rmse"])
    assert curve[-1]["rmse"] < curve[0]["rmse"]
    sex = report["leakage"]["attacks"]["sex"]["observations"]
    assert list(sex) == ["window", "clip", "long"]
    assert list(sex["clip"]["views"]) == ["code", "unprotected", "raw", "label"]
    assert {"logistic", "boosted trees", "Transformer"} == set(sex["clip"]["views"]["code"]["attackers"])
    assert sex["clip"]["views"]["raw"]["found"]


def test_the_page_works_offline_on_a_phone_and_keeps_names_as_text(run):
    with browser_page(width=380) as seen:
        seen.page.goto((run / "report.html").as_uri())
        text = seen.page.inner_text("body")
        assert (seen.errors, seen.requests, seen.scrolls_sideways()) == (
            [],
            [(run / "report.html").as_uri()],
            False,
        )
        widths = seen.page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) >= 4 and min(widths) > 0
        assert seen.page.locator("script, [onerror]").count() == 0
        gain = seen.page.get_by_text("The model's gain").first.bounding_box()
        assert gain["x"] + gain["width"] <= 380
        assert seen.page.locator("table:not(:has(thead))").count() == 0  # so that print repeats the headings
        assert seen.page.pdf().startswith(b"%PDF")
    assert HOSTILE in text and "nan" not in text.lower().split()
    assert (
        text.index("Does the model work?") < text.index("What does it leak?") < text.index("During training")
    )
    for promise in (
        "not itself a private release",
        "Nothing here is clinically validated",
        "They have no privacy",
    ):
        assert promise in text


def test_no_id_or_file_name_is_in_a_report(run):
    for name in ("report.html", "report.json", "metrics.jsonl"):
        text = (run / name).read_text()
        assert not [word for word in ("synthetic-0", ".wav", ".csv") if word in text]


def test_the_page_names_a_weights_file_by_its_hash(run, tmp_path):
    (weights := tmp_path / "someones-weights").write_bytes(b"")
    files = study_files(Study().with_weights(str(weights)), report_of(run), None)
    assert b"someones-weights" in files["study.yaml"] and b"someones-weights" not in files["report.html"]


def test_the_same_audio_under_two_ids_is_one_person(small_cohort):
    first, *others = small_cohort.participants[:3]
    for people, warnings in [((first, *others), 0), ((first, replace(first, id="twin"), *others), 1)]:
        cohort = replace(small_cohort, participants=people)
        report = simulate(Study(sites=1, holdout=0, stages=[QUICK]), [cohort]).report
        assert sum("count as one" in warning for warning in report["warnings"]) == warnings
        assert report["data"]["people"] == report["data"]["flow"][0]["people"] == 3


def test_the_figures_come_from_what_a_device_computes(run, small_cohort):
    scorer, cache = load_bundle(run / "model.sottovoce").scorer, FeatureCache()
    speakers, _ = find_speech(small_cohort.participants[:2], scorer.front_end, cache, SILENT)
    dataset = Dataset({"a": speakers}, DataSpec(), scorer.front_end, Mel(scorer.front_end), cache)
    found = dataset.outputs(scorer, dataset.everyone)
    for row, entry in enumerate(dataset.entries):
        expected = scorer.score(entry.load().frames, entry.load().voiced)
        assert (found.codes[row] == expected.codes).all()
        assert {task: own[row] for task, own in found.scores.items()} == pytest.approx(expected.scores)


def test_baselines_without_dp_change_nothing_in_the_bundle_or_the_statement(small_cohort):
    study = Study(stages=[QUICK], sites=2, holdout=0.34, seed=1)
    plain, retrained = (simulate(study, [small_cohort], retrain_baselines=flag) for flag in (False, True))
    assert (plain.bundle, plain.report["privacy"]) == (retrained.bundle, retrained.report["privacy"])
    assert [own.report["comparisons"]["kind"] for own in (plain, retrained)] == ["linear heads", "retrained"]
    figures = [own.report["results"]["agitation"]["figures"] for own in (plain, retrained)]
    assert (
        figures[0]["model"] == figures[1]["model"] != figures[1]["pooled_no_dp"] != figures[0]["pooled_no_dp"]
    )
    assert len(retrained.report["results"]["agitation"]["sites_alone"]) == 2
    assert set(members(plain.bundle)[0]["about"]) == {
        "study",
        "simulation",
        "synthetic",
        "model",
        "sound_types",
    }


@pytest.mark.parametrize(
    ("changes", "noised"), [({}, True), ({"seed": 0}, False), ({"epsilon": "inf"}, False)]
)
def test_the_card_has_figures_only_where_they_are_noised(small_cohort, changes, noised):
    privacy = {"private_evaluation": True, "epsilon": changes.get("epsilon", 8)}
    study = Study(stages=[QUICK | {"rounds": 1}], sites=1, privacy=privacy, seed=changes.get("seed"))
    outcome = simulate(study, [small_cohort])
    manifest, card = members(outcome.bundle)
    assert outcome.report["private_results"]
    assert ("private_results" in manifest["about"], "| agitation |" in card) == (noised, noised)
    assert ("no DP guarantee" in card) != noised
    assert "never a diagnosis" in card and "synthetic data" in card


def test_the_card_keeps_names_as_text(run):
    card = members((run / "model.sottovoce").read_bytes())[1]
    assert card.count("\\<img") == card.count("<img") == 1  # the study's name; no site's is in it


def test_holdout_0_measures_nothing(small_cohort):
    report = simulate(Study(stages=[QUICK | {"rounds": 1}], sites=1, holdout=0), [small_cohort]).report
    assert (report["results"], report.keys() & {"leakage", "curves", "maps"}) == ({}, set())
    assert b"Nobody with a label was held out" in report_html(report, "")


def test_a_preview_holds_the_cohort_and_an_auc_but_no_sites_name(manifest):
    study = Study(stages=[QUICK | {"rounds": 1}], holdout=0.5, seed=0, privacy={"epsilon": "inf"})
    outcome = simulate(study, [read_corpus(manifest)], private_report=True)
    files = outcome.files()
    preview = json.loads(files["private-report.json"])
    counts = {(cell["variable"], cell["value"]): cell["count"] for cell in preview["cohort"]}
    exact = outcome.report["cohort_table"]["everyone"]
    assert counts["people", "all"] == exact["people"] == 24
    assert counts["sex", "female"] == exact["counts"]["sex"]["female"]
    assert preview["results"]["agitation"]["auc"].keys() == {"value", "low", "high"}
    assert b"x.invalid" in files["report.json"]
    assert b"x.invalid" not in files["private-report.json"] + files["private-report.html"]


@pytest.mark.parametrize("people", [200, 0, None])
def test_a_real_deployments_report_has_only_private_figures(run, people):
    simulated = report_of(run)
    counts = np.array([np.linspace(2, 0, 10), np.linspace(0, 2, 10)]) * (people or 0) / 20
    design = plain_design(DEPRESSION)
    figures = private_figures(DEPRESSION, design, {"all": counts[None] @ design.encoder}, 1.0, None)
    site = {"name": HOSTILE, "delta": 1e-5, "guarantee": True, "epsilon": 2.999, "releases": [{"steps": 40}]}
    report = {key: simulated[key] for key in ("written_by", "study", "model")} | {
        "simulation": False,
        "data": {
            "corpora": [],
            "synthetic": False,
            "sites": [{"name": HOSTILE, "size": 150, "tasks": ["agitation"]}],
        },
        "results": {},
        "private_results": {} if people is None else {"agitation": figures | {"threshold": 0.5}},
        "privacy": simulated["privacy"] | {"guarantee": True, "summary": "At epsilon 3.", "sites": [site]},
        "bundle": {"bytes": 468_000, "correlation_with_torch": None},
        "warnings": [],
    }
    page = report_html(report, "name: ward").decode()
    expected = {
        200: "own evaluation of about 200 people",
        0: "Too few people",
        None: "No site sent a private",
    }
    assert expected[people] in page and "real deployment" in page and "declared 150 training people" in page
    assert not [word for word in ("not itself a private release", "<img src=//", "None") if word in page]
    assert json.loads(report_json(report))["simulation"] is False


def test_evaluate_measures_a_bundle_in_noise_and_by_telephone(evaluate, run, small_manifest, tmp_path):
    done = evaluate(small_manifest, "--snr", 0, "--json")
    report = done.report
    assert json.loads(done.out) == report and report["results"]["agitation"]["people"] == 12
    rows = sottovoce("score", run / "model.sottovoce", small_manifest).rows
    with small_manifest.open() as file:
        errors = [
            float(a["agitation"]) - float(b["agitation"])
            for a, b in zip(rows, csv.DictReader(file), strict=True)
        ]
    rmse = report["results"]["agitation"]["figures"]["model"]["rmse"]
    assert rmse == pytest.approx(np.sqrt(np.mean(np.square(errors))), abs=1e-3)
    each = {
        own["name"]: own["tasks"]["agitation"]["figures"]["rmse"]["value"]
        for own in report["conditions"]["each"]
    }
    assert list(each) == ["Clean", "Synthetic pink noise, SNR 0 dB", "Telephone band"]
    assert each["Clean"] == pytest.approx(rmse) and len(set(each.values())) == 3
    attacks = report["leakage"]["attacks"]
    assert (attacks["sex"]["people"], attacks["speaker"]["people"]) == (12, 12)
    assert "--trained-on" in attacks["membership"]["not_measurable"]
    page = (tmp_path / "e" / "report.html").read_text()
    assert "If these people did, the figures flatter it" in page
    assert not re.search("held.out|no part in training", page + "\n".join(printed(report)), re.IGNORECASE)


def test_evaluate_learns_from_the_training_people_and_refuses_an_overlap(evaluate, manifest, tmp_path):
    bare = ["path", "participant", "agitation"]
    known, unseen = (
        only(manifest, tmp_path / f"{n}.csv", lambda r, n=n: number_of(r) % 2 == n, bare) for n in (0, 1)
    )
    done = evaluate(unseen, "--trained-on", manifest)
    assert (done.status, "12 people in --corpus and in --trained-on share a recording" in done.err) == (
        1,
        True,
    )
    done = evaluate(unseen, "--trained-on", known, "--no-conditions")
    report = done.report
    assert "people held out: 12" in done.out
    assert (report["data"]["people"], report["leakage"]["attacks"]["membership"]["people"]) == (12, 24)
    assert (list(report["results"]), report["conditions"]) == (["agitation"], None)
    assert "Not measurable: the corpus gives no sex" in (tmp_path / "e" / "report.html").read_text()


def test_three_speakers_of_one_class_give_reasons_and_no_crash(evaluate, manifest, tmp_path):
    three = only(
        manifest,
        tmp_path / "m.csv",
        lambda r: number_of(r) in (1, 3, 5),
        ["path", "participant", "depression"],
    )
    done = evaluate(three, "--no-conditions")
    page = (tmp_path / "e" / "report.html").read_text()
    assert "Leakage: not measurable, there are fewer than 4 people" in done.out
    assert "Depression: not measurable.</b> That is because fewer than 4 people were tested." in page


def test_a_corpus_without_labels_still_gets_attacked_but_inconclusively(evaluate, small_manifest, tmp_path):
    report = evaluate(rewritten(small_manifest, tmp_path / "m.csv", ["path", "participant"])).report
    assert (report["results"], "only leakage is measured" in report["warnings"][-1]) == ({}, True)
    assert report["leakage"]["inconclusive"] and "not_measurable" in report["conditions"]


def test_evaluate_leaves_the_rest_of_a_folder_alone(evaluate, manifest, tmp_path):
    (tmp_path / "e").mkdir()
    (tmp_path / "e" / "model.sottovoce").write_text("mine")
    one = only(manifest, tmp_path / "m.csv", lambda row: number_of(row) == 1)
    (figures := tmp_path / "e" / "figures").mkdir()
    for name in ("mine.png", "an_older_task-roc.png"):
        (figures / name).write_text("")
    assert "--overwrite" in evaluate(one).err
    assert evaluate(one, "--overwrite", "--no-conditions").status == 0
    assert (tmp_path / "e" / "model.sottovoce").read_text() == "mine"
    assert (figures / "mine.png").exists() and not (figures / "an_older_task-roc.png").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--snr", "nan"], "--snr: must be from"),
        (["--noise", "gone.wav"], "gone.wav: cannot be used as noise"),
        (["--official-split"], "has no official test split"),
    ],
)
def test_a_bad_flag_gets_one_message(evaluate, small_manifest, tmp_path, flags, message):
    done = evaluate(small_manifest, *flags)
    assert (done.status, message in done.err, (tmp_path / "e").exists()) == (1, True, False)


@pytest.mark.parametrize("recorded", [False, True])
def test_noise_is_added_at_the_level_asked_for(small_cohort, tmp_path, recorded):
    write(tmp_path / "hum.wav", np.sin(np.arange(9000) / 9) / 2)
    source = small_cohort.participants[0].recordings[0].source
    noisy = Degraded(source, 7, (AudioFile(tmp_path / "hum.wav"),) * recorded)
    clean, heard = (np.concatenate(list(own.samples())) for own in (source, noisy))
    assert 10 * np.log10(np.mean(clean**2) / np.mean((heard - clean) ** 2)) == pytest.approx(7, abs=0.01)


def test_the_telephone_keeps_only_its_band():
    heard = telephone(np.random.default_rng(0).standard_normal(64_000).astype(np.float32))
    power, hertz = np.abs(np.fft.rfft(heard)) ** 2, np.fft.rfftfreq(len(heard), 1 / 16_000)
    low, middle, high = (
        power[(a < hertz) & (hertz < b)].mean() for a, b in ((0, 100), (500, 2500), (4200, 8000))
    )
    assert max(low, high) < middle / 300
