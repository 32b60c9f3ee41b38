"""A coordinator can send weights so large that a last bit decides a whole gradient."""

import numpy as np
import pytest
import torch

from sottovoce.audio.cache import FeatureCache
from sottovoce.audit import run
from sottovoce.audit.rig import nudged_weights, open_rig
from sottovoce.client import gradients, lanes
from sottovoce.corpora.speech import find_speech
from sottovoce.methods import batches
from sottovoce.progress import SILENT
from sottovoce.protocol.messages import SiteCard
from sottovoce.resolver import resolve
from sottovoce.study.schema import Study
from sottovoce.tasks import TASKS
from tests.privacy.helpers import new_folder, opened, quick_study

STUDY = Study(
    model={"backbone": "cnn-lstm", "weights": "none", "code": "shared"},
    stages=[{"windows_per_person": 2, "train": {"encoder": 1}, "objectives": {"task": 1}, "clip_norm": 1}],
)


def largest_move(cohort, *, apart):
    """How far, in clip norms, the sum moves when one more person joins one who is there."""
    study, cache = resolve(STUDY), FeatureCache()
    speakers, _ = find_speech(cohort.participants, study.front_end.frames, cache, SILENT)
    site = gradients.Gradients(
        study, TASKS, SiteCard(name="a", size=2, tasks=TASKS), speakers, cache, shared_batches=not apart
    )
    weights = {name: value * 100 ** (value.ndim > 1) for name, value in nudged_weights(study).items()}

    def total(*people):
        return site.clipped_sum(study.stage_runs()[0], 0, weights, people, b"")

    return max(float((total(person, 0) - total(person)).norm()) for person in range(1, len(speakers)))


def rounding_by(moves, monkeypatch, part="windows", by=2.0**-22):
    """Make a batch move the last bits of its own input, on every machine, as real kernels may."""
    real = batches.stacked

    def stacked(rows):
        batch = real(rows)
        return batch | {part: batch[part] + by * moves(batch[part])}

    monkeypatch.setattr(gradients, "_LANES", {})
    for module in (batches, lanes):
        monkeypatch.setattr(module, "stacked", stacked)


def shape_and_lane(windows):
    return (len(windows) - 1 + torch.arange(len(windows))).view(-1, *[1] * (windows.ndim - 1))


def test_a_real_site_keeps_the_bound_that_dense_batches_break(small_cohort, four_threads, monkeypatch):
    rounding_by(shape_and_lane, monkeypatch)
    monkeypatch.setattr(gradients, "safe_lanes", lambda *_: [1])  # an LSTM takes long to try
    assert largest_move(small_cohort, apart=True) == pytest.approx(1, abs=1e-9)
    assert largest_move(small_cohort, apart=False) > 1.001


def shrinking_batches(monkeypatch):
    real = batches.stacked
    monkeypatch.setattr(batches, "stacked", lambda rows: real(list(filter(None, rows))))
    monkeypatch.setattr(batches, "lane_of", lambda person, key, lanes: int(person[-1]) % lanes)


def lanes_by_position(monkeypatch):
    real = batches.stacked
    monkeypatch.setattr(batches, "stacked", lambda rows: real(sorted(rows, key=lambda row: row is None)))
    monkeypatch.setattr(batches, "lane_of", lambda person, key, lanes: int(person[-1]) % lanes)


@pytest.mark.parametrize("plant", [None, shrinking_batches, lanes_by_position])
def test_the_audit_catches_a_batch_whose_shape_or_order_depends_on_others(rig, monkeypatch, plant):
    rounding_by(
        shape_and_lane, monkeypatch, "embedding", 0.01
    )  # as large as a deep net would make a last bit
    if plant:
        plant(monkeypatch)
    name, test = next(
        one
        for one in run.planned_checks(quick_study(stage={"objectives": {"task": 1}, "clip_norm": 1e-4}))
        if "crafted" in one[0]
    )
    found = run.made(test, rig, name)
    assert found.passed == (plant is None) and "moved the sum" in found.detail, found.detail


@pytest.fixture(scope="module")
def rig():
    with open_rig(quick_study()) as opened:
        yield opened


@pytest.mark.parametrize(
    ("moves", "shapes"),
    [
        (lambda windows: 0, {4}),
        (lambda windows: 8 * windows.roll(1, 0).nan_to_num(), {1}),
        (lambda windows: 0 * windows.sum(), {1}),  # NaN crosses lanes
    ],
)
def test_a_real_site_uses_lanes_only_where_they_do_not_touch(
    tmp_path, small_cohort, monkeypatch, moves, shapes
):
    rounding_by(moves, monkeypatch)
    study = quick_study(stage={"objectives": {"tmae": 1}, "train": {"adapter": 1}})
    probe, sizes, real = opened(new_folder(tmp_path), study, small_cohort), set(), gradients.batches

    def counted(*args, **options):
        for batch in real(*args, **options):
            sizes.add(len(batch["recording"]))
            yield batch

    monkeypatch.setattr(gradients, "batches", counted)
    probe.train(nudged_weights(study), 0)
    assert sizes == shapes


def test_padding_adds_nothing(small_cohort):
    study, cache = resolve(Study()), FeatureCache()
    speakers, _ = find_speech(small_cohort.participants, study.front_end.frames, cache, SILENT)
    card, sums = SiteCard(name="a", size=12, tasks=TASKS), []
    for shared in (True, False):
        site = gradients.Gradients(study, TASKS, card, speakers, cache, shared_batches=shared)
        sums.append(site.clipped_sum(study.stage_runs()[0], 0, nudged_weights(study), range(12), b""))
    assert site._lanes == [4] and (sums[0] - sums[1]).norm() < 1e-3 * sums[0].norm()


def test_a_batch_has_one_memory_layout_whoever_is_in_it():
    plain = {"steps": np.ones((2, 3, 4), np.float32)}
    transposed = {"steps": np.ones((2, 4, 3), np.float32).transpose(0, 2, 1)}
    layouts = {batches.stacked([transposed, other])["steps"].stride() for other in (plain, transposed, None)}
    assert layouts == {(24, 12, 4, 1)}
