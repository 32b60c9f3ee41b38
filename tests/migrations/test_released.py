"""Today's code opens what a release wrote on one machine: studies, bundles, transcripts and caches."""

import shutil

import numpy as np
import pytest

from sottovoce.api import Scorer, load_study
from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.sources import AudioFile
from tests.support.released import rig
from tests.support.released.rig import read_json, rows_of
from tests.support.released.surface import lost_keys

only_second = pytest.mark.parametrize("release", [rig.SECOND])


@pytest.fixture
def earliest(tmp_path):
    """Today's code beside ``0.1``, whose files are older than 572e1c9; its bundle has no model card."""
    return rig.Installation(shutil.copytree(rig.HERE / "0.1", tmp_path / "earliest"))


def test_the_earliest_bundle_gives_the_scores_that_it_gave(earliest):
    rows = rows_of(earliest.run("score run/model.sottovoce synthetic.flac --windows"))
    assert [float(row["agitation"]) for row in rows] == pytest.approx([2.9189, 2.4885, 2.4885], abs=1e-3)
    assert [row["code"][:2] for row in rows] == ["20", "10", "10"]


def test_the_earliest_study_has_the_digest_that_its_ledger_holds(earliest):
    held = read_json(earliest.root / "ledger.json")["studies"][0]["digest"]
    assert load_study(earliest.root / "run/study.yaml").digest() == held


def test_the_earliest_ledger_opens_whole(earliest):
    earliest.run("site ledger --site site --export now.json")
    then = read_json(earliest.root / "ledger.json")
    now = read_json(earliest.root / "now.json")
    assert now["chain"][: len(then["chain"])] == then["chain"]
    assert now["withdrawn"] == 1
    training = then["total"]["training"]
    assert {key: now["total"]["training"][key] for key in training} == pytest.approx(training)


def test_every_resolved_study_keeps_its_digest(today, root, facts):
    with today.entered():
        digests = {path.stem: load_study(path).digest() for path in (root / "studies").iterdir()}
    assert digests == facts["digests"]
    assert load_study(root / "run/study.yaml").digest() == facts["digests"]["seeded"]


@pytest.mark.parametrize(
    ("release", "study"),
    [
        (rig.FIRST, "default"),
        (rig.SECOND, "default"),
        (rig.SECOND, "tasks"),
        *(pytest.param(one, "mp-ib", marks=pytest.mark.soak) for one in rig.RELEASES),
        *(pytest.param(one, "ussd", marks=pytest.mark.soak) for one in rig.RELEASES),
        pytest.param(rig.SECOND, "vowels", marks=pytest.mark.soak),
    ],
)
def test_a_resolved_study_trains_as_many_weights_under_the_same_noise(today, facts, release, study):
    now = today.json(f"plan studies/{study}.yaml")
    then = facts["plans"][study]
    assert now["digest"] == then["digest"]
    for stage, stored in zip(now["stages"], then["stages"], strict=True):
        for key in ("noise_multiplier", "sample_rate", "steps", "weights"):
            assert stage[key] == pytest.approx(stored[key], rel=1e-3), key
    if study == "default":
        assert not lost_keys(release, "plan", now)


def assert_same_scores(now, then, share=0):
    """Another processor may round an odd window's code the other way, so a few scores may differ."""
    columns = list(then[0])
    assert list(now[0])[: len(columns)] == columns
    assert [row["path"] for row in now] == [row["path"] for row in then]
    scored = [column for column in columns if column not in ("path", "code") and then[0][column]]
    old = np.array([[float(row[column]) for column in scored] for row in then])
    new = np.array([[float(row[column]) for column in scored] for row in now])
    assert np.isclose(new, old, rtol=share, atol=2e-3).mean(axis=0).min() > 0.75


@pytest.mark.parametrize("command", ["score", "score --windows"])
def test_the_default_bundle_gives_the_scores_that_it_gave(today, facts, command):
    assert_same_scores(rows_of(today.run(f"{command} run/model.sottovoce corpus/few.csv")), facts[command])


@only_second
def test_the_default_bundle_gives_the_embedding_that_it_gave(today, facts):
    assert_same_scores(rows_of(today.run(f"embed run/model.sottovoce {rig.CALM}")), facts["embed"])


@only_second
@pytest.mark.parametrize("kind", ["tasks", "adapted", "pretrained", "coordinator"])
def test_each_other_kind_of_bundle_gives_the_scores_that_it_gave(today, facts, kind):
    if kind == "pretrained":
        pytest.importorskip("transformers", reason="it needs the pretrained extra")
    (bundle,) = [path for path in facts["scores"] if path.startswith(kind)]
    # These two have `gate: voice`, which now passes more of each recording.
    share = 0.1 if kind in ("tasks", "adapted") else 0
    assert_same_scores(rows_of(today.run(f"score {bundle} corpus/few.csv")), facts["scores"][bundle], share)


def test_a_bundle_keeps_its_privacy_statement(root):
    reports = [path for path in root.rglob("report.json") if path.with_name("model.sottovoce").exists()]
    reports = [path for path in reports if path.parent.name != "pretrained"]
    assert len(reports) >= 2
    for report in reports:
        stated = read_json(report)["privacy"]
        kept = Scorer(report.with_name("model.sottovoce")).privacy
        for key in ("guarantee", "epsilon", "delta", "trusted_epsilon"):
            assert kept.get(key) == stated.get(key), (report, key)


@only_second
def test_an_adapted_bundle_still_cannot_start_a_deployed_study(today, root):
    (root / "from-adapted.yaml").write_text("model: {weights: adapted/model.sottovoce}\n")
    assert "adapted" in today.refusal("server submit from-adapted.yaml").replace("adapted/", "")


@only_second
@pytest.mark.usefixtures("brief_attackers")
def test_a_resolved_study_runs_and_its_report_has_the_documented_keys(today, root):
    """Most of the 18 people are held out, since a report leaves out what too few cannot measure."""
    today.run("simulate run/study.yaml --corpus corpus/manifest.csv --holdout 0.7 --out now")
    assert load_study(root / "now/study.yaml").digest() == (
        load_study(root / "run/study.yaml").model_copy(update={"holdout": 0.7}).digest()
    )
    for release in rig.RELEASES:
        assert not lost_keys(release, "simulate", read_json(root / "now/report.json"))


def test_added_transcripts_are_found(today, release):
    found = today.json("check corpus/untranscribed.csv")
    assert found["transcribed"] == found["recordings"] == 4
    assert not lost_keys(release, "check", found)


def test_a_purge_leaves_nothing_of_the_release_s_cache(today, root):
    def cached():
        return [path for path in (root / "cache").rglob("*") if path.is_file() and path.stat().st_size]

    assert len(cached()) > 9
    today.run("cache purge")
    assert cached() == []


def test_one_recording_s_old_features_are_found_and_purged(root):
    entries = set(root.glob("cache/features/*/*"))
    count, _ = FeatureCache(root / "cache").purge([AudioFile(root / rig.CALM)])
    assert 0 < count == len(entries - set(root.glob("cache/features/*/*"))) < len(entries) / 4


@pytest.mark.soak
def test_a_stopped_comparison_is_finished_in_its_folder(today, root, release):
    today.run("compare comparison.yaml --corpus corpus/manifest.csv --out comparison")
    report = read_json(root / "comparison/report.json")
    assert {"Default", "Without USSD"} <= {variant["name"] for variant in report["variants"]}
    assert not lost_keys(release, "compare", report)
