"""The runtime gives what torch gives, for every option that a bundle can hold."""

import io

import numpy as np
import pytest
import torch

from sottovoce.methods.build import build_learner
from sottovoce.models.export import exported
from sottovoce.models.head_tensors import head_settings, head_tensors
from sottovoce.models.quantize import rounded_state, weight_levels
from sottovoce.models.voice import Unchanged, VoiceModel
from sottovoce.resolver import load_study
from sottovoce.runtime import codes
from sottovoce.runtime.bundle import read_bundle
from sottovoce.runtime.heads import Heads
from sottovoce.study.schema import ModelSettings, Voting
from sottovoce.tasks import AGITATION, DEPRESSION, TASKS

EMBEDDINGS = np.random.default_rng(0).normal(size=(400, 128)).astype(np.float32)
FULL = {"code_rank": 32, "code_values": 1}
WIDTHS = ["int2", "int3", "int4", "int5", "int6", "int7", "int8", "fp16"]


def model_with(**settings):
    model = VoiceModel(Unchanged(), ModelSettings(**FULL | settings), TASKS).requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(0, 0.1)
    return model


def heads_of(model):
    return Heads(head_tensors(model, lambda: EMBEDDINGS), head_settings(model, Voting()))


@pytest.mark.parametrize(
    "settings",
    [{"code": "shared", "state_width": width} for width in WIDTHS]
    + [
        {},
        {"code_values": 4},
        {"code": "shared", "code_rank": 8},
        {"fusion": True},
        {"head_width": 8},
        {"code": "shared", "state_norm": True, "fusion": True, "head_width": 8},
    ],
    ids=str,
)
def test_the_runtimes_heads_agree_with_torch(settings):
    model = model_with(**settings)
    found = heads_of(model).read(EMBEDDINGS).scores
    for task, expected in model(torch.from_numpy(EMBEDDINGS)[:, None]).items():
        assert expected.std() > 0.001
        assert np.mean(np.abs(found[task] - expected.numpy()) < 1e-3) > 0.99  # a value on a boundary may flip


def test_rounding_only_at_export_stays_close_to_the_float_model():
    model = model_with(code="shared", state_quantization="ptq")
    expected = model(torch.from_numpy(EMBEDDINGS)[:, None])["agitation"].numpy()
    assert 0.9 < np.corrcoef(heads_of(model).read(EMBEDDINGS).scores["agitation"], expected)[0, 1] < 0.9999


def test_int4_weights_take_2048_bytes_and_the_levels_from_minus_7_to_7():
    model = model_with(code="shared")
    packed = head_tensors(model, lambda: EMBEDDINGS)["state.weight"]
    levels = codes.unpack_nibbles(packed)
    assert packed.nbytes == 32 * 128 // 2
    assert (levels.min(), levels.max()) == (-7, 7)
    assert np.array_equal(levels, weight_levels(model.state.rows["shared"].weight, 4)[0])


def test_nibbles_and_hex_digits_are_twos_complement():
    levels = np.arange(-8, 8, dtype=np.int8)
    assert codes.hex_code(levels) == "89abcdef01234567"
    assert codes.pack_nibbles(levels)[:2].tolist() == [0x98, 0xBA]
    assert np.array_equal(codes.unpack_nibbles(codes.pack_nibbles(levels)), levels)


def test_activations_use_minus_8_to_7_and_pass_gradients_straight_through():
    state = torch.linspace(-9, 9, 200, requires_grad=True)
    code = rounded_state(state, 4)
    code.sum().backward()
    assert (code / codes.state_step(4)).unique().tolist() == list(range(-8, 8))
    assert state.grad.eq(1).all()


@pytest.mark.parametrize("fusion", [False, True])
def test_a_narrow_code_holds_one_value_a_task_and_zeros(fusion):
    assert np.flatnonzero(
        heads_of(model_with(fusion=fusion)).read(EMBEDDINGS).codes.any(axis=0)
    ).tolist() == [0, 1]
    assert heads_of(model_with(code="shared")).read(EMBEDDINGS).codes.any(axis=0).all()


def test_fusion_looks_back_sixteen_windows_and_never_ahead():
    heads, changed = heads_of(model_with(code="shared", state_width="fp16", fusion=True)), EMBEDDINGS.copy()
    changed[100] += 5
    moved = (
        np.abs(heads.read(changed).scores["agitation"] - heads.read(EMBEDDINGS).scores["agitation"]) > 1e-4
    )
    assert np.flatnonzero(moved).tolist() == list(range(100, 116))


def test_dynamic_precision_widens_the_least_sure_eighth_and_never_the_exported_code():
    model = model_with(code="shared", dynamic_precision=True)
    dynamic = heads_of(model).read(EMBEDDINGS)
    model.settings = ModelSettings(code="shared", **FULL)
    fixed = heads_of(model).read(EMBEDDINGS)
    assert np.mean(dynamic.scores["agitation"] != fixed.scores["agitation"]) == pytest.approx(0.12, abs=0.01)
    assert np.array_equal(dynamic.codes, fixed.codes)


def test_the_runtimes_traits_agree_with_torch():
    model = model_with()
    expected = model.trait(model.adapter(torch.from_numpy(EMBEDDINGS)))
    np.testing.assert_allclose(heads_of(model).traits(EMBEDDINGS), expected, atol=5e-3)


def test_a_majority_counts_heads_where_a_mean_weighs_them():
    scores = np.array([0.51, 0.52, 0.0])
    assert DEPRESSION.majority(scores) == pytest.approx(2 / 3) and scores.mean() < 0.5
    assert AGITATION.majority(scores) == 0.51


def test_a_bundle_of_several_voters_gives_each_ones_vote():
    study = load_study({"model": {"backbone": "compact", "code": "shared"}, "voting": {"seeds": 3}})
    models = [build_learner(study, TASKS, member).model for member in range(3)]
    bundle = read_bundle(io.BytesIO(exported(models, study, privacy={}, about={})), "")
    scored = bundle.scorer.score(np.float32(20 * EMBEDDINGS[:, :64]), np.ones(400, bool))
    assert len(set(scored.votes["agitation"])) == 3
    assert scored.scores["agitation"] == pytest.approx(np.mean(scored.votes["agitation"]))
