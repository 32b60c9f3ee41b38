"""Each expected value is worked out by hand, and each test also names the near miss that it tells apart."""

import math

import numpy as np
import pytest
import torch

from sottovoce.privacy.accounting import Release
from sottovoce.privacy.randomness import Randomness
from sottovoce.protocol.messages import SiteCard
from sottovoce.strategies.aggregation import Average
from sottovoce.strategies.local_noise import LocalNoise
from sottovoce.strategies.releases.optimizer import ServerOptimizer
from sottovoce.study.schema import PrivacySettings, Stage


def local(noise=0.0, rate=1.0, values=2):
    release = Release(noise_multiplier=noise, sample_rate=rate, steps=1)
    return LocalNoise(Stage(clip_norm=0.5), release, PrivacySettings(), lambda tasks: {"w": (values,)})


def card(size, name="a"):
    return SiteCard(name=name, size=size, tasks=())


def array(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ({}, "other tensors"),
        ({"w": array(0, 0), "count": array(12)}, "other tensors"),
        ({"w": array(0)}, "wrong shape"),  # it would broadcast
        ({"w": np.zeros(2)}, "wrong shape or type"),
        ({"w": array(0, np.nan)}, "not finite"),
        ({"w": array(0, np.inf)}, "not finite"),
        ({"w": array(0, 1.6)}, "larger than clipping and noise"),
        ({"w": array(3e38, 3e38)}, "larger than clipping and noise"),
    ],
)
def test_a_reply_that_cannot_be_honest_is_named(reply, fault):
    assert fault in local(noise=1).fault(reply, card(10))


@pytest.mark.parametrize(("size", "noise", "rate"), [(1, 30.0, 1.0), (150, 0.0, 1.0), (10, 1.0, 0.1)])
def test_the_largest_honest_reply_is_believed(size, noise, rate):
    aggregation, site = local(noise, rate, 400), card(size)
    everyone_agrees = torch.full((400,), size * 0.5 / 20, dtype=torch.float64)
    assert aggregation.fault(aggregation.reply(everyone_agrees, site, Randomness(), None), site) is None


def test_sites_are_weighted_by_declared_size():
    replies = {card(10): {"w": array(0.5)}, card(30): {"w": array(-0.5)}}
    mean = local(2, rate=0.5).average(replies)["w"]
    assert mean.gradient == pytest.approx([-0.5])  # in clip norms; an unweighted mean is 0
    assert mean.noise == pytest.approx(4 * math.sqrt(2) / 40)


def test_each_block_is_averaged_over_the_sites_that_sent_it():
    replies = {card(10): {"shared": array(0.1), "own": array(0.2)}, card(10, "b"): {"shared": array(0.3)}}
    means = local().average(replies)
    assert means["shared"].gradient == pytest.approx([0.4])
    assert means["own"].gradient == pytest.approx([0.4])  # over both sites it would be 0.2


def path(gradients, noise=0.0, scale=1.0, **settings):
    usual = {"rounds": len(gradients), "learning_rate": 1, "momentum": 0, "tail": 0, "optimizer": "sgd"}
    optimizer = ServerOptimizer(
        {"w": array(0), "idle": array(7)}, Stage(**usual | settings), {"w": scale, "idle": 1}
    )
    visited = []
    for gradient in gradients:
        optimizer.step({"w": Average(np.array([gradient], float), noise)})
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


def test_the_stride_is_capped_by_the_noise():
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
