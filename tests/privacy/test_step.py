import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sottovoce.privacy.step import clipped_sum
from sottovoce.study.schema import Stage

WEIGHTS = {"a": torch.ones(2), "b": torch.ones(())}


def summed(people, scales=(1.0, 1.0), **how):
    """Each person's gradient is their own three numbers."""

    def loss(weights, data):
        return weights["a"] @ data["row"][:2] + weights["b"] * data["row"][2]

    batches = [{"row": torch.tensor(people, dtype=torch.float32)}]
    return clipped_sum(
        loss, WEIGHTS, batches, clip_norm=2, scales=dict(zip("ab", scales, strict=True)), **how
    )


@settings(deadline=None, database=None, derandomize=True)
@given(st.tuples(*[st.floats(width=32)] * 3), st.tuples(*[st.floats(1e-4, 1e4)] * 2), st.booleans())
def test_whatever_a_person_holds_and_however_blocks_are_scaled_the_bound_holds(
    person, scales, stateless_loss
):
    others = [(3.0, -4.0, 0.5), (0.1, 0.0, 0.0)]
    assert (
        summed([*others, person], scales, stateless_loss=stateless_loss)
        - summed(others, scales, stateless_loss=stateless_loss)
    ).norm() <= 2 * (1 + 1e-12)


def test_one_clip_covers_all_tensors_and_leaves_a_small_gradient_alone():
    assert summed([(3.0, 0.0, 4.0)]).tolist() == pytest.approx([1.2, 0, 1.6])
    assert summed([(0.5, 0.25, -1.0), (1.0, math.nan, 1.0)]).tolist() == [0.5, 0.25, -1]


def test_a_loss_may_not_draw_its_own_random_numbers():
    with pytest.raises(RuntimeError, match="randomness"):
        clipped_sum(
            lambda w, _: w["b"] * torch.rand(()),
            WEIGHTS,
            [{"row": torch.ones(2)}],
            clip_norm=1,
            scales=dict.fromkeys(WEIGHTS, 1),
        )


def test_a_loss_that_uses_no_trained_weight_adds_zero():
    batches, scales = [{"row": torch.ones(2)}], dict.fromkeys(WEIGHTS, 1)
    assert not clipped_sum(
        lambda _, data: data["row"], WEIGHTS, batches, clip_norm=1, scales=scales, stateless_loss=True
    ).any()


@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e-150, 1e-3, 1.0])
def test_the_bound_holds_at_the_least_clip_norm_that_a_study_may_ask_for(scale):
    with pytest.raises(ValueError, match="clip_norm"):
        Stage(clip_norm=1e-176)
    clip_norm, scales = Stage(clip_norm=1e-6).clip_norm, dict.fromkeys(WEIGHTS, scale)
    total = clipped_sum(
        lambda w, data: w["b"].sum() * data["row"],
        WEIGHTS,
        [{"row": torch.tensor([1e6])}],
        clip_norm=clip_norm,
        scales=scales,
    )
    assert 0 < total.abs().max() <= clip_norm * (1 + 1e-12)
