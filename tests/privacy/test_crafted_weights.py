"""A coordinator can send weights so large that a last bit decides a whole gradient."""

import pytest

from sottovoce.audio.cache import FeatureCache
from sottovoce.audit import run
from sottovoce.audit.rig import nudged_weights, open_rig
from sottovoce.client import gradients
from sottovoce.corpora.speech import find_speech
from sottovoce.methods.build import resolve_study
from sottovoce.progress import SILENT
from sottovoce.protocol.messages import SiteCard
from sottovoce.study.schema import Study
from sottovoce.tasks import TASKS
from tests.privacy.helpers import new_folder, opened, quick_study

STUDY = Study(
    model={"backbone": "cnn-lstm", "weights": "none", "code": "shared"},
    stages=[{"windows_per_person": 2, "train": {"encoder": 1}, "objectives": {"task": 1}, "clip_norm": 1}],
)


def largest_move(cohort, *, apart):
    """How far, in clip norms, the sum moves when one more person joins one who is there."""
    study, cache = resolve_study(STUDY), FeatureCache()
    speakers, _ = find_speech(cohort.participants, study.front_end.frames, cache, SILENT)
    site = gradients.Gradients(
        study, TASKS, SiteCard(name="a", size=2, tasks=TASKS), speakers, cache, shared_batches=not apart
    )
    weights = {name: value * 100 ** (value.ndim > 1) for name, value in nudged_weights(study).items()}

    def total(*people):
        return site.clipped_sum(study.stage_runs()[0], 0, weights, people, b"")

    return max(float((total(person, 0) - total(person)).norm()) for person in range(1, len(speakers)))


def batch_dependent_rounding(monkeypatch):
    """Make a batch's size move the last bits of its input, on every machine, as most kernels do."""
    real = gradients.batches

    def batches(*args, **options):
        for batch in real(*args, **options):
            yield batch | {"windows": batch["windows"] * (1 + 2.0**-22 * (len(batch["windows"]) - 1))}

    monkeypatch.setattr(gradients, "batches", batches)


def test_people_computed_apart_keep_the_bound_that_batches_break(small_cohort, four_threads, monkeypatch):
    batch_dependent_rounding(monkeypatch)
    assert largest_move(small_cohort, apart=True) == pytest.approx(1, abs=1e-9)
    assert largest_move(small_cohort, apart=False) > 1.001


def test_the_audit_catches_a_real_site_that_batches(monkeypatch):
    batch_dependent_rounding(monkeypatch)
    study, real = resolve_study(STUDY), gradients.batches
    name, test = next(planned for planned in run.planned_checks(study) if "crafted" in planned[0])
    with open_rig(study) as rig:
        sound = run.made(test, rig, name)
        monkeypatch.setattr(gradients, "batches", lambda *args, shared: real(*args, shared=True))
        broken = run.made(test, rig, name)
    assert sound.passed and "at most 1.0000" in sound.detail, sound.detail
    assert not broken.passed and "moved the sum" in broken.detail


def test_a_real_site_computes_people_apart(tmp_path, small_cohort, monkeypatch):
    sizes, real, study = [], gradients.batches, quick_study()

    def counted(*args, **options):
        for batch in real(*args, **options):
            sizes.append(len(batch["recording"]))
            yield batch

    monkeypatch.setattr(gradients, "batches", counted)
    opened(new_folder(tmp_path), study, small_cohort).train(nudged_weights(study), 0)
    assert len(sizes) > 1 and set(sizes) == {1}
