"""A coordinator can send weights so large that a last bit decides a whole gradient."""

import numpy as np
import pytest
from numpy.linalg import norm

from sottovoce.audio.cache import FeatureCache
from sottovoce.audit.rig import nudged_weights
from sottovoce.methods import batches, site_gradients
from sottovoce.methods.site_gradients import SiteGradients
from sottovoce.protocol.messages import SiteCard
from sottovoce.resolver import resolve
from sottovoce.study.schema import Study
from sottovoce.tasks import TASKS
from tests.support.rounding import rounding_by, shape_and_slot
from tests.support.sites import new_folder, opened, prepared_people
from tests.support.studies import compact_study

STUDY = Study(
    model={"backbone": "cnn-lstm", "weights": "none", "code": "shared"},
    stages=[{"windows_per_person": 2, "train": {"encoder": 1}, "objectives": {"task": 1}, "clip_norm": 1}],
)


def largest_move(cohort, *, shared_batches):
    """How far, in clip norms, the sum moves when one more person joins one who is there."""
    study = resolve(STUDY)
    newcomer, *others = prepared_people(study, cohort.participants[:6])
    card = SiteCard(name="a", size=2, tasks=TASKS)
    site = SiteGradients(study, TASKS, card, FeatureCache(), shared_batches=shared_batches)
    weights = {name: value * 100 ** (value.ndim > 1) for name, value in nudged_weights(study).items()}

    def total(*people):
        return site.clipped_sum(study.stage_runs()[0], 0, weights, people, b"")

    return max(norm(total(person, newcomer) - total(person)) for person in others)


@pytest.mark.slow
def test_a_real_site_keeps_the_bound_that_dense_batches_break(small_cohort, four_threads, monkeypatch):
    rounding_by(shape_and_slot, monkeypatch)
    monkeypatch.setattr(site_gradients, "safe_batch_slots", lambda *_: [1])  # an LSTM takes long to try
    assert largest_move(small_cohort, shared_batches=False) == pytest.approx(1, abs=1e-9)
    assert largest_move(small_cohort, shared_batches=True) > 1.001


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moves", "shapes"),
    [
        (lambda windows: 0, {4}),
        (lambda windows: 8 * windows.roll(1, 0).nan_to_num(), {1}),
        (lambda windows: 0 * windows.sum(), {1}),  # NaN crosses slots
    ],
)
def test_a_real_site_uses_slots_only_where_they_do_not_touch(
    tmp_path, small_cohort, monkeypatch, moves, shapes
):
    rounding_by(moves, monkeypatch)
    study = compact_study(stage={"objectives": {"tmae": 1}, "train": {"adapter": 1}})
    probe, sizes, real = opened(new_folder(tmp_path), study, small_cohort), set(), batches.batches

    def counted(*args, **options):
        for batch in real(*args, **options):
            sizes.add(len(batch["recording"]))
            yield batch

    monkeypatch.setattr(site_gradients, "batches", counted)
    probe.train(nudged_weights(study), 0)
    assert sizes == shapes


@pytest.mark.slow
def test_padding_adds_nothing(small_cohort):
    study = resolve(Study())
    people = prepared_people(study, small_cohort.participants)
    card = SiteCard(name="a", size=12, tasks=TASKS)
    sums = []
    for shared in (True, False):
        site = SiteGradients(study, TASKS, card, FeatureCache(), shared_batches=shared)
        sums.append(site.clipped_sum(study.stage_runs()[1], 0, nudged_weights(study), people, b""))
    assert site._batch_slots[1] == 4
    assert norm(sums[0] - sums[1]) < 1e-3 * norm(sums[0])


def test_a_batch_has_one_memory_layout_whoever_is_in_it():
    plain = {"steps": np.ones((2, 3, 4), np.float32)}
    transposed = {"steps": np.ones((2, 4, 3), np.float32).transpose(0, 2, 1)}
    layouts = {batches.stacked([transposed, other])["steps"].stride() for other in (plain, transposed, None)}
    assert layouts == {(24, 12, 4, 1)}
