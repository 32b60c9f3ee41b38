"""A plug-in that carries anything from one person to the next would break the bound, so it is refused."""

import pytest
import torch
from numpy.linalg import norm

from sottovoce.audio.cache import FeatureCache
from sottovoce.audit.rig import nudged_weights
from sottovoce.methods.learner import Learner
from sottovoce.methods.objective import OBJECTIVES
from sottovoce.methods.site_gradients import SiteGradients
from sottovoce.methods.task import TaskLoss as Task
from sottovoce.protocol.messages import SiteCard
from sottovoce.study.objectives import KNOWN_OBJECTIVES
from sottovoce.study.schema import Study
from sottovoce.tasks import TASKS
from tests.support.sites import prepared_people
from tests.support.studies import compact_study


class Remembering(Task):
    def __init__(self, settings, setup):
        super().__init__(settings, setup)
        self.mean = torch.nn.Parameter(torch.zeros(()))

    def loss(self, person):
        with torch.no_grad():
            self.mean.mul_(0.9).add_(0.1 * person.windows.mean())
        return super().loss(person) * self.mean


class Counting(Task):
    def __init__(self, settings, setup):
        super().__init__(settings, setup)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def loss(self, person):
        self.calls += 1
        return super().loss(person) / self.calls


@pytest.fixture
def summed(small_cohort):
    """People go one to a batch, as at a real site."""

    def total(study, *chosen):
        people = prepared_people(study, [small_cohort.participants[index] for index in chosen])
        site = SiteGradients(study, TASKS, SiteCard(name="a", size=1, tasks=TASKS), FeatureCache())
        return site.clipped_sum(study.stage_runs()[0], 0, nudged_weights(study), people, b"")

    return total


@pytest.mark.parametrize("plugin", [Remembering, Counting])
def test_a_plugin_that_keeps_state_is_refused_and_would_otherwise_move_others(summed, monkeypatch, plugin):
    monkeypatch.setitem(OBJECTIVES, "stateful", plugin)
    monkeypatch.setitem(KNOWN_OBJECTIVES, "stateful", KNOWN_OBJECTIVES["task"])
    study = compact_study(stage={"objectives": {"stateful": 1}, "clip_norm": 1000})
    with pytest.raises(RuntimeError, match=r"in-?place|broadcast shape"):
        summed(study, 0, 1)
    monkeypatch.setattr(Learner, "is_built_in", lambda *_: True)
    assert norm(summed(study, 0, 1) - summed(study, 0) - summed(study, 1)) > 1e-4


def test_our_own_objectives_give_the_same_sum_with_the_guard_as_without(summed, monkeypatch):
    objectives = dict.fromkeys(Study().objective_names, 0.1)
    study = compact_study(stage={"objectives": objectives, "train": {"adapter": 1, "state": 1}})
    quick = summed(study, 0, 1, 2)
    monkeypatch.setattr(Learner, "is_built_in", lambda *_: False)
    assert norm(quick - summed(study, 0, 1, 2)) < 1e-5 * norm(quick)
