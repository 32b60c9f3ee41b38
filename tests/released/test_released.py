"""Today's code goes on with what a release wrote on one machine: studies, runs, caches and comparisons."""

import shutil
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import yaml

from sottovoce.api import Scorer, load_study
from tests.released import rig
from tests.released.rig import columns_of, lost_keys, pinned, read_json, rows_of


@pytest.fixture
def first(tmp_path):
    """Today's code beside ``0.1``, whose files are older than the release; its bundle has no model card."""
    return rig.Installation(rig.CHECKOUT, shutil.copytree(rig.HERE / "0.1", tmp_path / "first"))


def test_the_first_bundle_gives_the_scores_that_it_gave(first):
    rows = rows_of(first.run("score run/model.sottovoce synthetic.flac --windows").stdout)
    assert [float(row["agitation"]) for row in rows] == pytest.approx([2.9189, 2.4885, 2.4885], abs=1e-3)
    assert [row["code"][:2] for row in rows] == ["20", "10", "10"]


def test_the_first_study_has_the_digest_that_its_ledger_holds(first):
    held = read_json(first.root / "ledger.json")["studies"][0]["digest"]
    assert load_study(first.root / "run/study.yaml").digest() == held


def test_the_first_ledger_opens_whole(first):
    first.run("site ledger --site site --export now.json")
    then, now = (read_json(first.root / name) for name in ("ledger.json", "now.json"))
    assert now["chain"] == then["chain"] and now["withdrawn"] == 1
    assert now["total"]["training"] == pytest.approx(then["total"]["training"])


def test_every_resolved_study_keeps_its_digest(root, facts):
    digests = {path.stem: load_study(path).digest() for path in (root / "studies").iterdir()}
    assert digests == facts["digests"]
    assert load_study(root / "run/study.yaml").digest() == facts["digests"]["seeded"]


@pytest.mark.parametrize(
    "preset", ["default", *(pytest.param(name, marks=pytest.mark.soak) for name in ("mp-ib", "ussd"))]
)
def test_a_resolved_preset_trains_as_many_weights_under_the_same_noise(today, facts, preset):
    now, then = today.json(f"plan studies/{preset}.yaml"), facts["plans"][preset]
    assert now["digest"] == then["digest"] and not lost_keys("plan", now)
    for stage, released in zip(now["stages"], then["stages"], strict=True):
        for key in ("noise_multiplier", "sample_rate", "steps", "weights"):
            assert stage[key] == pytest.approx(released[key], rel=1e-3), key


@pytest.mark.parametrize("command", ["score", "score --windows"])
def test_the_bundle_gives_the_scores_that_it_gave(today, facts, command):
    said = today.run(f"{command} run/model.sottovoce corpus/few.csv").stdout
    columns = pinned()["columns"][command]
    assert columns_of(said)[: len(columns)] == columns
    for column in ("agitation", "depression"):
        now, then = ([float(row[column]) for row in rows] for rows in (rows_of(said), facts[command]))
        # Another processor may round an odd window's code the other way.
        assert len(now) == len(then) and np.mean(np.isclose(now, then, atol=2e-3)) > 0.85


@pytest.mark.soak
def test_the_bundle_is_evaluated_and_the_report_has_the_released_keys(today):
    tested = "--corpus corpus/south.csv --trained-on corpus/north.csv --snr 5"
    assert not lost_keys("evaluate", today.json(f"evaluate run/model.sottovoce {tested}"))


def test_added_transcripts_are_found(today):
    found = today.json("check corpus/untranscribed.csv")
    assert found["transcribed"] == found["recordings"] == 4
    assert not lost_keys("check", found)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """The killed simulation's folder once it has run again, what it said, and the cache as it was before."""
    today = rig.Installation(rig.CHECKOUT, rig.unpack_stored(tmp_path_factory.mktemp("resumed")))
    before = cache_entries(today.root)
    done = today.run("simulate studies/killed.yaml --corpus corpus/few.csv --out resumed")
    return today.root, done.stderr, before


def cache_entries(root):
    return {path: path.stat().st_mtime_ns for path in root.glob("cache/features/*/*")}


def test_a_killed_simulation_goes_on_from_its_checkpoint(resumed):
    root, said, _ = resumed
    assert "Going on from an unfinished run, after 2 rounds" in said
    sites = read_json(root / "resumed/report.json")["privacy"]["sites"]
    assert [sum(release["steps"] for release in site["releases"]) for site in sites] == [5, 5]
    assert [site["epsilon"] for site in sites] == pytest.approx([3, 3], abs=0.01)
    assert not list(root.glob("cache/unfinished/*/checkpoint.safetensors"))


def test_cached_features_are_used(resumed):
    root, _, before = resumed
    assert len(before) >= 16 and cache_entries(root) == before


def test_a_purge_leaves_nothing_of_the_release_s_cache(today, root):
    today.run("cache purge")
    assert not cache_entries(root) and not list(root.glob("cache/unfinished/*/checkpoint.safetensors"))


def test_a_stopped_comparison_does_only_what_is_missing(today, root):
    said = today.run("compare comparison.yaml --corpus corpus/manifest.csv --out comparison").stderr
    done_before = [line for line in said.splitlines() if "done before" in line]
    assert len(done_before) == 2 and all("Default" in line for line in done_before), said
    assert not lost_keys("compare", read_json(root / "comparison/report.json"))
    columns = columns_of((root / "comparison/table.csv").read_text())
    assert set(pinned()["columns"]["compare"]) <= set(columns)


def assert_same_model(root):
    """Compare the bundles in ``then`` and ``now``: the heads bit for bit, the encoder by what it hears."""
    bundles = [root / folder / "model.sottovoce" for folder in ("then", "now")]
    then, now = (
        safetensors.numpy.load(zipfile.ZipFile(path).read("heads-0.safetensors")) for path in bundles
    )
    for name, tensor in then.items():
        np.testing.assert_array_equal(now[name], tensor, err_msg=name)
    scorers = [Scorer(path) for path in bundles]
    for recording in sorted(root.glob("corpus/audio/*"))[::8]:
        then, now = (scorer.score(recording) for scorer in scorers)
        assert np.array_equal(now.codes, then.codes) and now.agitation == pytest.approx(then.agitation)


def test_a_seeded_run_of_the_default_study_gives_the_release_s_weights(today, release, root):
    release.run("simulate run/study.yaml --corpus corpus/manifest.csv --out then")
    shutil.rmtree(root / "cache")  # so that today's front end counts too
    today.run("simulate run/study.yaml --corpus corpus/manifest.csv --out now")
    assert_same_model(root)
    assert not lost_keys("simulate", read_json(root / "now/report.json"))
    assert load_study(root / "now/study.yaml").digest() == load_study(root / "run/study.yaml").digest()
    scores = [release.run(f"score {run}/model.sottovoce corpus/few.csv").stdout for run in ("then", "now")]
    assert scores[0] == scores[1]  # a released device can run what a released study gives today


def shorten(root, preset):
    study = yaml.safe_load((root / f"studies/{preset}.yaml").read_text())
    study["stages"] = [stage | {"rounds": 1, "sample_rate": 1.0} for stage in study["stages"]]
    (root / "short.yaml").write_text(yaml.safe_dump(study | {"seed": 0, "sites": 2}, sort_keys=False))


@pytest.mark.soak
def test_a_seeded_run_of_mp_ib_gives_the_release_s_weights(today, release, root):
    shorten(root, "mp-ib")
    for installation, out in ((release, "then"), (today, "now")):
        installation.run(f"simulate short.yaml --corpus corpus/few.csv --holdout 0 --out {out}")
    assert_same_model(root)


@pytest.mark.soak
def test_a_seeded_run_of_ussd_gives_the_release_s_figures(today, release, root):
    """Its backbone has no bundle, so its weights show only in what it scores."""
    shorten(root, "ussd")
    figures = []
    for installation, out in ((release, "then"), (today, "now")):
        installation.run(f"simulate short.yaml --corpus corpus/manifest.csv --holdout 0.4 --out {out}")
        figures.append(read_json(root / out / "report.json")["results"]["agitation"]["figures"]["model"])
    assert {name: figures[1][name] for name in figures[0]} == pytest.approx(figures[0])
