"""One person's rows, however bad, move a real site's sum by at most one clip norm."""

import itertools
import math
import shutil
from contextlib import nullcontext

import numpy as np
import pytest

from sottovoce.audio.cache import CacheEntry, FeatureCache
from sottovoce.audit.rig import NoReplyError
from sottovoce.client import people, reading
from sottovoce.client.reading import forget_other_corpora
from tests.support.cli import sottovoce
from tests.support.manifests import rows_of, write_rows
from tests.support.service import Worker
from tests.support.sites import new_folder
from tests.support.studies import compact_study, quick_study

NO_NOISE = {"privacy": {"epsilon": math.inf}, "seed": 0, "stage": {"clip_norm": 1e-4}}
EXACT = compact_study(**NO_NOISE)
BOUND = 1.0001


@pytest.fixture
def rows(small_manifest):
    """Two recordings each of four people. The first two rows are the odd person's."""
    blank = dict.fromkeys(("start", "end", "channel", "phq8"), "")
    return [row | blank for row in rows_of(small_manifest)[:16:2]]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Return a maker of new sites, each of which reads the given rows from a manifest of its own."""
    monkeypatch.setenv("SOTTOVOCE_STATE", str(tmp_path))
    numbers = itertools.count()

    def started(rows, study=EXACT):
        folder = new_folder(tmp_path, f"clinic-{next(numbers)}", test_data=True)
        worker = Worker(folder, study, write_rows(folder.path.with_suffix(".csv"), rows))
        worker.manifest = folder.path.with_suffix(".csv")
        assert sottovoce("site", "people", "--site", folder.path, "--corpus", worker.manifest).status == 0
        return worker

    return started


BAD_CELLS = [
    {"age": 999},
    {"start": 2, "end": 1},
    {"phq8": 26},
    {"agitation": "high", "depression": 7, "sex": "7"},
    {"agitation": "1e999", "age": "nan"},
    {"end": 2_000_000},
    {"channel": "left ear"},
    {"path": "no\0file.wav"},
    {"path": "/"},
    {"path": "x" * 5000},
    {"participant": ""},
    {"session": "x" * 5000, "transcript": '"unclosed'},
]


@pytest.mark.slow
def test_a_bad_cell_that_appears_after_the_site_has_started_affects_its_person_alone(start, rows):
    without = start(rows[2:]).train(0)
    assert np.linalg.norm(without) > BOUND
    for cells in BAD_CELLS:
        worker = start(rows[2:])
        write_rows(worker.manifest, [rows[0] | cells, *rows[1:]])
        assert 0 < np.linalg.norm(worker.train(0) - without) <= BOUND, cells


def test_a_site_that_read_as_a_simulation_does_would_fail_for_one_bad_cell(start, rows, monkeypatch):
    worker = start(rows)
    shutil.rmtree(worker.folder.path / "last-reading")
    monkeypatch.setattr(reading, "misfits_as_blanks", lambda: nullcontext([]))
    write_rows(worker.manifest, [rows[0] | {"age": 999}, *rows[1:]])
    with pytest.raises(NoReplyError):
        worker.train(0)


@pytest.mark.parametrize("is_merged", [True, False])
def test_the_same_files_under_two_ids_add_one_gradient(start, rows, monkeypatch, is_merged):
    if not is_merged:
        monkeypatch.setattr(people, "privacy_units", lambda listed, _: listed)
        monkeypatch.setattr(people, "merged", lambda listed, *_: listed)
    twice = [*rows[:2], *(row | {"participant": "sub-X"} for row in rows[:2])]
    assert (np.linalg.norm(start(twice).train(0)) <= BOUND) == is_merged


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "binary": lambda path: path.write_bytes(bytes(range(256)) * 9),
    "no header": lambda path: path.write_text(path.read_text().partition("\n")[2]),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_manifest_that_cannot_be_read_gives_way_to_its_last_good_reading(clinic, damage):
    before = clinic.groups()
    DAMAGE[damage](clinic.manifest)
    assert clinic.groups() == before and "uses its tables as of" in clinic.run("people")


def test_a_running_site_trains_on_its_last_good_reading(start, rows):
    worker = start(rows)
    DAMAGE["binary"](worker.manifest)
    assert worker.train(0) == pytest.approx(start(rows).train(0), abs=1e-6)  # each site has its own order


def test_an_unforeseen_error_in_reading_gives_way_to_the_last_good_reading_too(clinic, monkeypatch):
    before = clinic.groups()
    monkeypatch.setattr(reading, "_read_and_copy", lambda *_: 1 / 0)
    assert clinic.groups() == before


def test_a_look_at_another_corpus_keeps_the_last_good_reading_until_the_site_forgets_that_one(clinic):
    before = clinic.groups()
    trial = write_rows(clinic.manifest.with_name("trial.csv"), clinic.rows[:4])
    clinic.run("people", "--corpus", trial)
    clinic.manifest.unlink()
    assert clinic.groups() == before
    forget_other_corpora(clinic.folder, clinic.manifest)
    assert len(list((clinic.path / "last-reading").rglob("*.csv"))) == 1 and clinic.groups() == before


def test_a_withdrawal_reaches_a_running_study_under_an_id_that_has_since_changed(start, rows):
    worker = start(rows)
    worker.train(0)
    write_rows(worker.manifest, [row | {"participant": "new"} for row in rows[:2]] + rows[2:])
    assert sottovoce("site", "withdraw", "NEW", "--site", worker.folder.path).status == 0
    assert worker.train(1) == pytest.approx(start(rows[2:]).train(1), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("recomputes", [True, False])
def test_emptying_the_cache_in_mid_study_changes_no_release(start, rows, tmp_path, monkeypatch, recomputes):
    monkeypatch.setenv("SOTTOVOCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SOTTOVOCE_WORKERS", "1")
    study = quick_study(**NO_NOISE | {"privacy": {"epsilon": math.inf, "calibration": 0.1}})
    expected = start(rows[:4], study).release("calibration")
    worker = start(rows[:4], study)
    worker.train(0)
    if not recomputes:
        monkeypatch.setattr(CacheEntry, "_computed_again", lambda *_: 1 / 0)
    assert FeatureCache().purge()[0] > 0 and expected.any()
    assert np.array_equal(worker.release("calibration"), expected) == recomputes
