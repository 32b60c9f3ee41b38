import json
import math
import os
import signal
import subprocess
import sys
import time
import zipfile

import pytest

from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.evaluation import run_folder
from tests.support.audio import write
from tests.support.cli import report_of, rewritten, sottovoce
from tests.support.paths import SHARED_DATA

pytestmark = pytest.mark.usefixtures("brief_attackers")

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 70000\n"


@pytest.fixture
def simulate(tmp_path, small_manifest, brief_study):
    def simulate(*flags, corpus=small_manifest, study=brief_study, out=tmp_path / "run"):
        return sottovoce("simulate", study, "--corpus", corpus, "--out", out, *flags)

    return simulate


@pytest.fixture
def study_with(tmp_path, brief_study):
    """The brief study, with one more objective."""

    def study_with(objective):
        stages = f"stages: [{{rounds: 1, windows_per_person: 4, objectives: {{task: 1, {objective}: 0.1}}}}]"
        (tmp_path / "s.yaml").write_text(f"extends: {brief_study}\n{stages}")
        return tmp_path / "s.yaml"

    return study_with


def test_a_run_writes_a_model_a_study_and_a_report_with_baselines(run):
    written = {path.name for path in run.iterdir()}
    assert written >= {"figures", "metrics.jsonl", "model.sottovoce", "predictions.csv"}
    assert written >= {"report.html", "report.json", "study.yaml"}
    report = report_of(run)
    assert [site["name"] for site in report["privacy"]["sites"]] == ["site-1", "site-2"]
    assert all(7.9 < site["epsilon"] <= 8 for site in report["privacy"]["sites"])
    for task in ("agitation", "depression"):
        assert report["results"][task]["people"] == 4
        assert list(report["results"][task]["figures"])[:3] == ["model", "loudness", "constant"]
    assert report["bundle"]["bytes"] == (run / "model.sottovoce").stat().st_size


def test_training_lowers_the_public_starts_error_on_unseen_people(simulate, tmp_path):
    unseen = write_small_cohort(tmp_path / "unseen", people=8, seed=1)
    labels = [recording.agitation for recording in read_corpus(unseen).recordings]
    study = tmp_path / "s.yaml"
    errors = []
    for stage in ("{rounds: 1, learning_rate: 0}", "{rounds: 20}"):
        study.write_text(f"stages: [{stage}]\nprivacy: {{calibration: 0}}")
        simulate("--epsilon", "inf", "--seed", 0, "--sites", 1, "--holdout", 0, "--overwrite", study=study)
        rows = sottovoce("score", tmp_path / "run/model.sottovoce", unseen).rows
        errors.append(math.dist(labels, [float(row["agitation"]) for row in rows]))
    assert errors[1] < 0.8 * errors[0]


def test_smoothness_is_called_idle_where_every_recording_is_one_window(
    simulate, study_with, small_manifest, tmp_path
):
    short = rewritten(small_manifest, tmp_path / "m.csv", change=lambda row: row | {"end": 1.5})
    done = simulate("--sites", 1, "--holdout", 0, corpus=short, study=study_with("smoothness"))
    assert "smoothness has nothing to work on" in done.err


def test_every_output_says_synthetic_and_names_no_person_or_file(run, small_cohort):
    with zipfile.ZipFile(run / "model.sottovoce") as bundle:
        manifest = bundle.read("manifest.json").decode()
    assert json.loads(manifest)["about"]["synthetic"]
    page = (run / "report.html").read_text()
    assert "Synthetic data" in page
    assert "synthetic data" in (run / "study.yaml").read_text()
    for text in (manifest, page, (run / "report.json").read_text()):
        assert ".wav" not in text
        assert not [person.id for person in small_cohort.participants if person.id in text]


def test_a_seed_repeats_a_run_from_its_own_study_file_and_voids_the_guarantee(simulate, tmp_path):
    first = simulate("--seed", 7, "--sites", 2, "--holdout", 0)
    simulate(study=tmp_path / "run" / "study.yaml", out=tmp_path / "again")
    assert (tmp_path / "run" / "model.sottovoce").read_bytes() == (
        tmp_path / "again" / "model.sottovoce"
    ).read_bytes()
    assert "no DP guarantee" in first.out
    assert "no DP guarantee" in (tmp_path / "run" / "report.html").read_text()


def test_without_a_seed_no_two_runs_are_alike(simulate, tmp_path):
    for name in "ab":
        simulate("--sites", 1, "--holdout", 0, out=tmp_path / name)
    first, second = (
        zipfile.Path(tmp_path / name / "model.sottovoce", "heads-0.safetensors") for name in "ab"
    )
    assert first.read_bytes() != second.read_bytes()
    assert report_of(tmp_path / "a")["results"] == {}


def test_epsilon_inf_turns_dp_off_and_says_so(simulate, tmp_path):
    assert "no DP guarantee" in simulate("--epsilon", "inf", "--sites", 1, "--holdout", 0).out
    assert report_of(tmp_path / "run")["privacy"]["sites"][0]["epsilon"] is None


def test_paths_people_and_one_label_are_enough_and_idle_terms_are_named(
    simulate, study_with, small_manifest, tmp_path
):
    bare = rewritten(small_manifest, tmp_path / "bare.csv", ["path", "participant", "depression"])
    done = simulate("--sites", 2, corpus=bare, study=study_with("mine"))
    assert "mine has nothing to work on at any site: nobody has a sex or an age" in done.err
    assert any("mine has nothing" in warning for warning in report_of(tmp_path / "run")["warnings"])
    row = sottovoce("score", tmp_path / "run" / "model.sottovoce", bare).rows[0]
    assert (row["agitation"], 0 < float(row["depression"]) < 1) == ("", True)


def test_a_manifests_own_sites_are_kept_and_an_unlabelled_one_takes_part(simulate, small_manifest, tmp_path):
    def at_two_sites(row):
        unlabelled = {"site": "<b>west", "agitation": "", "depression": "", "phq8": ""}
        return row | (unlabelled if int(row["participant"][-1]) % 2 else {"site": "east"})

    simulate(corpus=rewritten(small_manifest, tmp_path / "m.csv", change=at_two_sites))
    report = report_of(tmp_path / "run")
    assert {site["name"]: len(site["tasks"]) for site in report["data"]["sites"]} == {"<b>west": 0, "east": 2}
    assert [max(one["steps"] for one in site["releases"]) for site in report["privacy"]["sites"]] == [2, 2]
    assert "<b>west" not in (tmp_path / "run" / "report.html").read_text()


def _bad_files(folder, good):
    files = {
        "empty.wav": b"",
        "cut.wav": good.read_bytes()[:9000],
        "notes.wav": b"hello" * 99,
        "lfs.wav": LFS_POINTER,
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    write(folder / "silent.wav", [0.0] * 32000)
    return [*files, "silent.wav", "gone.wav"]


def test_bad_recordings_are_skipped_named_and_counted(simulate, small_manifest, small_cohort, tmp_path):
    names = _bad_files(tmp_path, small_cohort.participants[0].recordings[0].source.path)
    manifest = rewritten(small_manifest, tmp_path / "m.csv", ["path", "participant", "agitation"])
    bad_rows = "".join(f"{name},someone,1\n" for name in names)
    manifest.write_text(manifest.read_text() + bad_rows)
    done = simulate("--sites", 1, "--holdout", 0, corpus=manifest)
    assert done.status == 0
    assert all(f"Skipped {name}: " in done.err for name in names)
    assert report_of(tmp_path / "run")["data"]["skipped"] == len(names)

    manifest.write_text("path,participant,agitation\n" + bad_rows)
    done = simulate(corpus=manifest, out=tmp_path / "none")
    assert (done.status, "Nothing usable is left" in done.err, (tmp_path / "none").exists()) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sites", 13], "more sites (13) than people"),
        (["--sites", 0], "--sites: sites must be"),
        (["--epsilon", 0], "--epsilon: epsilon must be"),
        (["--epsilon", -2], "--epsilon: epsilon must be"),
        (["--epsilon", "nan"], "--epsilon: epsilon must be"),
        (["--holdout", 1], "--holdout: holdout must be"),
        (["--plugin", "gone.py"], "gone.py: does not exist"),
    ],
)
def test_a_bad_flag_gets_one_message(simulate, tmp_path, flags, message):
    done = simulate(*flags)
    assert (done.status, done.out, (tmp_path / "run").exists()) == (1, "", False)
    assert message in done.err.splitlines()[-1]


def test_wrong_usage_is_status_2():
    assert sottovoce("simulate", "--sights", 3).status == 2


def test_a_manifest_without_labels_is_refused(simulate, small_manifest, tmp_path):
    done = simulate(corpus=rewritten(small_manifest, tmp_path / "m.csv", ["path", "participant"]))
    assert (done.status, "No training recording has a label" in done.err) == (1, True)


def test_an_existing_run_is_kept_unless_the_user_says_otherwise(simulate, tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("model.sottovoce", "notes.txt"):
        (tmp_path / "run" / name).write_text("mine")
    done = simulate()
    assert (done.status, "--overwrite" in done.err) == (1, True)
    assert (tmp_path / "run" / "model.sottovoce").read_text() == "mine"
    assert simulate("--overwrite", "--sites", 1, "--holdout", 0).status == 0
    assert zipfile.is_zipfile(tmp_path / "run" / "model.sottovoce")
    assert (tmp_path / "run" / "notes.txt").read_text() == "mine"


def test_a_folder_taken_during_the_run_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chosen = [run_folder.choose_folder(None, overwrite=False) for _ in "ab"]
    written = [
        run_folder.write_run(folder, {"report.json": b"%d" % n}, overwrite=False)
        for n, folder in enumerate(chosen)
    ]
    assert [(folder.name, (folder / "report.json").read_text()) for folder in written] == [
        ("run", "0"),
        ("run-2", "1"),
    ]


def test_ctrl_c_while_the_bundle_is_written_leaves_none_of_it(tmp_path, monkeypatch):
    def interrupted(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_folder.write_run(tmp_path, {"model.sottovoce": b"half"}, overwrite=False)
    assert not list(tmp_path.iterdir())


def test_ctrl_c_in_a_real_run_leaves_no_traceback_and_nothing_half_written(small_manifest, tmp_path):
    command = [
        sys.executable,
        "-m",
        "sottovoce",
        "simulate",
        "--corpus",
        small_manifest,
        "--out",
        tmp_path / "run",
    ]
    process = subprocess.Popen(
        command,
        env=os.environ | {"SOTTOVOCE_CACHE": str(tmp_path / "cache")},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    )
    while process.poll() is None and not list(tmp_path.rglob("*.arrays")):
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    assert b"Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == 130
    assert not (tmp_path / "run").exists()
    assert not list(tmp_path.rglob("*.partial"))


def test_with_no_corpus_it_trains_on_synthetic_data_and_replays_a_recording(
    brief_study, tmp_path, monkeypatch
):
    from functools import partial

    from sottovoce.simulations import example as demo

    monkeypatch.setattr(demo, "write_federation", partial(demo.write_federation, scale=0.03))
    done = sottovoce("simulate", brief_study, "--out", tmp_path, "--no-attacks")
    assert len(done.out.splitlines()) == 7 and str(tmp_path / "report.html") in done.out
    assert "Session 3" not in done.err and "time offsets" not in done.err
    assert report_of(tmp_path)["leakage"] == {"not_measurable": "the attacks were turned off"}
    assert "Trained on synthetic data. Sites: 7" in done.out
    assert "Replayed a new synthetic voice" in done.out
    assert set(report_of(tmp_path)["results"]) == {"agitation", "depression"}


@pytest.mark.soak
def test_the_whole_demo_beats_the_constant_predictor_and_its_private_code_hides_sex(tmp_path):
    done = sottovoce("simulate", "--out", tmp_path)
    assert done.status == 0 and "A wide code gives away sex" in done.out
    assert "What the methods hide" in (tmp_path / "report.html").read_text()
    plain, private = (code["attacks"]["sex"]["figure"] for code in report_of(tmp_path)["codes"])
    assert private["high"] < plain["low"]
    results = report_of(tmp_path)["results"]
    for task, error in (("agitation", "rmse"), ("depression", "brier")):
        assert results[task]["figures"]["model"][error] < results[task]["figures"]["constant"][error]


@pytest.mark.soak
@pytest.mark.skipif(not (SHARED_DATA / "cremad").is_dir(), reason="CREMA-D is not here")
def test_it_learns_acted_anger_from_real_speech(tmp_path):
    sottovoce("simulate", "--corpus", SHARED_DATA / "cremad", "--sites", 5, "--epsilon", 8, "--out", tmp_path)
    assert report_of(tmp_path)["results"]["agitation"]["figures"]["model"]["auc"] > 0.86
