"""The closed form gives the general path's gradients, and a real site computes each person alone."""

import numpy as np
import pytest
import torch

from sottovoce.audio.cache import FeatureCache
from sottovoce.audit.rig import nudged_weights
from sottovoce.methods import closed_form, site_gradients
from sottovoce.methods.site_gradients import SiteGradients
from sottovoce.methods.window_samples import PersonWindows
from sottovoce.models.encoders.base import WIDTH
from sottovoce.protocol.messages import SiteCard
from tests.support.studies import quick_study

WINDOWS = 8
OWN_TASKS = {
    "disorder": {"kind": "binary"},
    "vhi": {"kind": "score", "range": [0, 120]},
    "mood": {"kind": "classes", "classes": ["low", "even", "high"]},
}
STUDIES = {
    "the built-in tasks": {},
    "centred tasks of every kind": {"tasks": OWN_TASKS},
    "a shared code": {"model": {"code": "shared"}},
    "a normalised code with a hidden layer": {
        "model": {"code": "shared", "state_norm": True, "head_width": 8}
    },
    "no rounding in training": {"model": {"state_quantization": "ptq"}},
}


class EveryWindow(PersonWindows):
    """Gives the general path each window once, as the closed form takes them."""

    def sample(self, stage, run, rng, segments):
        rows = {name: values[self.recording] for name, values in self.rows.items()}
        facts = {"recording": self.recording, "follows": self.follows, "embedding": self.all_embeddings()}
        return rows | facts | self._steps_of(self.recording)


class Person:
    """Random embeddings of four recordings, each of which may lack any label."""

    text = None

    def __init__(self, study, number, windows=WINDOWS, scale=1.0):
        rng = np.random.default_rng(number)
        rows = {"visit": np.zeros(4, np.int64), "facts/task": np.zeros((4, 0), np.float32)}
        for task in study.task_names:
            rows[task] = rng.choice(np.float32([0, 1, np.nan]), 4)
        self.speech = EveryWindow(
            id=str(number),
            read=None,
            recording=np.sort(rng.integers(4, size=windows)),
            follows=np.zeros(windows, bool),
            rows=rows,
            needs_steps=False,
            encoded_by="public",
            _encoded={"embedding": np.float32(scale * rng.standard_normal((windows, WIDTH)))},
        )


def site_for(study, *, tasks=None, shared_batches=False):
    card = SiteCard(name="a", size=5, tasks=tasks or study.task_names)
    return SiteGradients(study, study.task_names, card, FeatureCache(), shared_batches=shared_batches)


def linear_study(clip_norm=0.15, **settings):
    stage = {"train": {"state": 0.7}, "objectives": {"task": 2}, "clip_norm": clip_norm}
    return quick_study(stage=stage, **settings)


@pytest.mark.parametrize("name", STUDIES)
def test_the_closed_form_equals_the_general_path(monkeypatch, name):
    for clip_norm in (0.01, 1000):  # everyone is clipped, and then nobody
        study = linear_study(clip_norm, **STUDIES[name])
        given = (study.stage_runs()[0], 0, nudged_weights(study), [Person(study, n) for n in range(5)], b"")
        site = site_for(study, shared_batches=True)
        assert closed_form.has_closed_form(site._learners[0], study.stages[0])
        quick = site.clipped_sum(*given)
        with monkeypatch.context() as patch:
            patch.setattr(site_gradients, "has_closed_form", lambda *_: False)
            general = site.clipped_sum(*given)
        assert np.linalg.norm(quick - general) < 1e-5 * np.linalg.norm(general)


def test_padding_people_of_unlike_lengths_changes_nothing():
    study = linear_study(tasks=OWN_TASKS)
    people = [Person(study, number, windows) for number, windows in enumerate((1, 7, 512))]
    given = (study.stage_runs()[0], 0, nudged_weights(study), people, b"")
    alone = site_for(study, tasks=("vhi", "mood")).clipped_sum(*given)
    together = site_for(study, tasks=("vhi", "mood"), shared_batches=True).clipped_sum(*given)
    assert np.linalg.norm(alone - together) < 1e-5 * np.linalg.norm(alone)


@pytest.mark.parametrize("is_real", [True, False])
def test_at_a_real_site_a_persons_row_is_bit_for_bit_independent_of_the_others(monkeypatch, is_real):
    """The padding is made to move a last bit, as real kernels may. A simulation's batches then fail."""
    study = linear_study(tasks=OWN_TASKS)
    real_padded = closed_form.padded
    rows = []

    def padded(people, tasks):
        embeddings, labels = real_padded(people, tasks)
        return embeddings * (1 + 2.0**-22 * (len(people) - 1)), labels

    monkeypatch.setattr(closed_form, "padded", padded)
    monkeypatch.setattr(closed_form, "add_clipped", lambda total, batch, norm: rows.extend(batch))
    site = site_for(study, shared_batches=not is_real)
    person = Person(study, 0)
    others = [Person(study, 1, 3), Person(study, 2, 512, scale=1e6), Person(study, 3, scale=np.nan)]
    for gain in (1, 1000):
        weights = {name: value * gain ** (value.ndim > 1) for name, value in nudged_weights(study).items()}
        rows.clear()
        site.clipped_sum(study.stage_runs()[0], 0, weights, [person], b"")
        site.clipped_sum(study.stage_runs()[0], 0, weights, [*others[:2], person, others[2]], b"")
        own, *in_company = rows
        assert own.any() and any(torch.equal(own, row) for row in in_company) == is_real
