"""The steps that the coordinator takes for an objective, on no data."""

import numpy as np
import pytest

from sottovoce.methods.ensemble import Ensemble
from sottovoce.resolver import load_study
from sottovoce.strategies.releases.base import NoisedSum, RunState
from sottovoce.strategies.releases.gradients import Gradients
from sottovoce.study.schema import Stage
from tests.support.planted import learner_for

ROWS = "model.state.rows.shared.weight"
HEAD = "model.heads.agitation.direct.weight"


@pytest.mark.parametrize("rank", [8, 32])
@pytest.mark.parametrize("blocks", [{"state": 1}, {"state": 1, "heads": 1}])
def test_shrinkage_keeps_the_logits_and_divides_all_else(rank, blocks):
    learner = learner_for(["task", "vib"], methods={"vib": {"shrinkage": 300}}, code_rank=rank)
    stage = Stage(objectives={"task": 1, "vib": 0.01}, train=blocks)
    rng = np.random.default_rng(0)
    before = {
        name: rng.normal(size=w.shape).astype(np.float32) for name, w in learner.arrays([stage]).items()
    }
    after = learner.proximal_step(stage, before)
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {ROWS}

    layers = []
    for weights in (before, after):
        learner.load(weights)
        layers.append(learner.model.state.affine()[0].numpy())
    head = learner.model.heads["agitation"].direct.weight.numpy()
    np.testing.assert_allclose(head @ layers[1], head @ layers[0], atol=1e-4)
    sizes = [np.linalg.svd(layer, compute_uv=False)[1:rank].sum() for layer in layers]
    assert sizes[1] == pytest.approx(sizes[0] / (1 + 300 * 0.01), rel=0.1)


def test_by_default_no_objective_changes_a_weight_at_the_coordinator():
    names = ["task", "vib", "mine", "adversary"]
    learner = learner_for(names)
    stage = Stage(objectives=dict.fromkeys(names, 1))
    before = {name: weight + 1 for name, weight in learner.arrays([stage]).items()}
    np.testing.assert_equal(learner.proximal_step(stage, before), before)


@pytest.mark.parametrize(("shrinkage", "rank"), [(10_000, 2), (0, 32)])
def test_noise_leaves_the_private_code_one_dimension_a_task(shrinkage, rank):
    """The second case is the broken variant: without shrinkage, noise fills every dimension."""
    study = load_study({"extends": "private-code", "methods": {"vib": {"shrinkage": shrinkage}}})
    model = Ensemble(study, study.task_names)
    (release,) = Gradients.of_study(study)
    state = RunState()
    rng = np.random.default_rng(0)
    shapes = release.shapes(model, None)
    for step in range(release.steps):
        sums = {name: NoisedSum(rng.normal(0, 10, shape), 10, 800) for name, shape in shapes.items()}
        release.absorb(model, state, step, sums)
    release.conclude(model, state, release.steps)
    model.load(state.weights)
    sizes = np.linalg.svd(model.speech[0].state.affine()[0].numpy(), compute_uv=False)
    assert (sizes > sizes[0] / 20).sum() == rank
