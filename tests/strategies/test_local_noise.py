"""Each expected value is worked out by hand, and each test also names the near miss that it tells apart."""

import math

import numpy as np
import pytest

from sottovoce.privacy.randomness import Randomness
from sottovoce.protocol.messages import SiteCard
from sottovoce.strategies.local_noise import LocalNoise
from sottovoce.strategies.plan import Part
from sottovoce.strategies.releases.gradients import Gradients
from tests.support.studies import quick_study


def local(noise=0.0, rate=1.0, values=2):
    (release,) = Gradients.of_study(quick_study(stage={"sample_rate": rate}))
    part = Part(number=0, release=release, noise_multiplier=noise, is_masked=False, charges=())
    return LocalNoise(part, 0.5, lambda tasks: {"w": (values,)})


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
def test_the_largest_honest_reply_is_accepted(size, noise, rate):
    aggregation, site = local(noise, rate, 400), card(size)
    everyone_agrees = np.full(400, size * 0.5 / 20)
    assert aggregation.fault(aggregation.reply(everyone_agrees, site, Randomness(), None), site) is None


def test_the_noise_has_the_stated_size_around_the_sum_over_the_declared_sample():
    aggregation = local(noise=6, rate=0.25, values=200_000)
    released = aggregation.reply(np.full(200_000, 20.0), card(40), Randomness(), None)["w"]
    assert released.mean() == pytest.approx(2, abs=0.005)  # both limits are over six deviations
    assert released.std() == pytest.approx(0.3, rel=0.01)


def test_sites_are_weighted_by_declared_size():
    replies = {card(10): {"w": array(0.5)}, card(30): {"w": array(-0.5)}}
    summed = local(2, rate=0.5).combine(replies)["w"]
    assert summed.total / summed.people == pytest.approx([-0.5])  # in clip norms; an unweighted mean is 0
    assert summed.noise / summed.people == pytest.approx(4 * math.sqrt(2) / 40)


def test_each_block_is_averaged_over_the_sites_that_sent_it():
    replies = {card(10): {"shared": array(0.1), "own": array(0.2)}, card(10, "b"): {"shared": array(0.3)}}
    means = {name: one.total / one.people for name, one in local().combine(replies).items()}
    assert means["shared"] == pytest.approx([0.4])
    assert means["own"] == pytest.approx([0.4])  # over both sites it would be 0.2
