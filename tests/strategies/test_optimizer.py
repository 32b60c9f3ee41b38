"""Each expected value is worked out by hand."""

import math

import numpy as np
import pytest
import torch

from sottovoce.strategies.releases.base import NoisedSum
from sottovoce.strategies.releases.optimizer import ServerOptimizer
from sottovoce.study.schema import Stage


def path(gradients, noise=0.0, scale=1.0, **settings):
    usual = {"rounds": len(gradients), "learning_rate": 1, "momentum": 0, "tail": 0, "optimizer": "sgd"}
    optimizer = ServerOptimizer(
        {"w": np.float32([0]), "idle": np.float32([7])}, Stage(**usual | settings), {"w": scale, "idle": 1}
    )
    visited = []
    for gradient in gradients:
        optimizer.step({"w": NoisedSum(np.array([10.0 * gradient]), noise=10 * noise, people=10)})
        visited.append(float(optimizer.weights["w"][0]))
    assert optimizer.result()["idle"] == 7
    return visited, float(optimizer.result()["w"][0])


def test_momentum_carries_a_gradient_on_without_shrinking_the_first_step():
    assert path([1, 0, 0], momentum=0.5)[0] == pytest.approx([-1, -1 - 1 / 3, -1 - 1 / 3 - 1 / 7])
    assert path([1, 0, 0])[0] == [-1, -1, -1]


@pytest.mark.parametrize(("tail", "result"), [(0, -4), (0.25, -4), (0.5, -3.5), (1, -2.5)])
def test_a_stage_ends_on_the_mean_of_its_tail(tail, result):
    assert path([1, 1, 1, 1], tail=tail) == ([-1, -2, -3, -4], result)


def test_a_blocks_scale_multiplies_its_step():
    assert path([1], scale=0.25)[1] == -0.25


def test_the_step_size_is_capped_by_the_noise():
    assert path([1] * 4, noise=2, noise_drift=0.4)[0][0] == pytest.approx(-0.4 / (2 * math.sqrt(4)))
    assert path([1] * 4, noise=0.01, noise_drift=0.4)[0][0] == -1


def test_adam_agrees_with_torch():
    weight, gradients, visited = torch.zeros(1, dtype=torch.float64), [0.3, -2.0, 0.01, 1.0], []
    adam = torch.optim.Adam([weight], lr=0.1, betas=(0.9, 0.99), eps=1e-12)
    for gradient in gradients:
        weight.grad = torch.full_like(weight, gradient)
        adam.step()
        visited.append(weight.item())
    assert path(gradients, optimizer="adam", momentum=0.9, learning_rate=0.1)[0] == pytest.approx(
        visited, abs=1e-6
    )
