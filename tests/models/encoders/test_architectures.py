import pytest
import torch
from opacus.validators import ModuleValidator
from torch import nn
from torch.func import functional_call, grad, vmap

from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.recurrent import LSTMLayer
from sottovoce.models.encoders.registry import build_backbone
from sottovoce.models.encoders.transformer import SelfAttention
from tests.support.encoders import COLUMNS, FRAMES, build, every_architecture, flat, loss


@pytest.fixture
def slow_fallback_is_an_error():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


@pytest.mark.slow
@every_architecture
@pytest.mark.usefixtures("slow_fallback_is_an_error")
def test_batched_gradients_equal_those_of_each_person_alone(name, kind):
    net, people = build(name, kind), torch.randn(3, 2, FRAMES, COLUMNS[kind])
    weights = {key: value.detach() for key, value in net.named_parameters()}
    gradient = grad(lambda weights, windows: loss(functional_call(net, weights, (windows,))))
    batched = vmap(gradient, in_dims=(None, 0), randomness="error")(weights, people)
    for person, windows in enumerate(people):
        alone = flat(torch.autograd.grad(loss(net(windows)), list(net.parameters())))
        together = flat(each[person] for each in batched.values())
        assert (together - alone).norm() < 1e-3 * alone.norm()


@every_architecture
def test_a_window_is_encoded_by_itself_and_without_chance(name, kind):
    net, windows = build(name, kind).train(), torch.randn(3, FRAMES, COLUMNS[kind])
    beside_others = net(torch.cat([windows, torch.full_like(windows[:1], torch.nan)]))
    alone = net.eval()(windows[:1])
    assert alone.embedding.shape == (1, 128)
    assert alone.steps.shape[::2] == (1, 128)
    torch.testing.assert_close(beside_others.embedding[:1], alone.embedding, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(beside_others.steps[:1], alone.steps, atol=1e-4, rtol=1e-4)
    assert beside_others.embedding[:3].std(dim=0).mean() > 1e-3


@every_architecture
def test_opacus_accepts_every_layer(name, kind):
    net = build(name, kind)
    assert ModuleValidator.validate(net) == []
    assert list(net.buffers()) == []
    holders = [layer for layer in net.modules() if list(layer.parameters(recurse=False))]
    assert all(
        isinstance(h, nn.Linear | nn.Conv1d | nn.Conv2d | nn.GroupNorm | nn.LayerNorm) for h in holders
    )


def test_the_compact_encoders_quick_convolutions_give_what_torchs_own_do():
    net, windows = build("compact", "mel"), torch.randn(3, 96, 40)
    quick = net(windows).steps
    for layer in net.modules():
        if isinstance(layer, nn.Conv1d):
            layer.__class__ = nn.Conv1d
    assert torch.allclose(quick, net(windows).steps, atol=1e-4)


@every_architecture
def test_the_shortest_window_allowed_trains_even_on_silence(name, kind):
    with pytest.raises(SottovoceError, match=r"front_end\.window_frames to \d+ or more") as refusal:
        build(name, kind, frames=0)
    frames = int(str(refusal.value).split()[-3])
    net = build(name, kind, frames)
    gradients = torch.autograd.grad(loss(net(torch.zeros(1, frames, COLUMNS[kind]))), list(net.parameters()))
    assert flat(gradients).isfinite().all()


@pytest.mark.parametrize(
    ("name", "kind", "columns", "published"),
    [
        ("cnn-lstm", "mel", 40, 280_000),
        ("cnn-lstm", "raw", 512, 445_000),
        ("ecapa-tdnn", "mel", 80, 515_000),
        ("ecapa-tdnn", "raw", 512, 595_000),
        ("lstm", "compare16", 130, 1_150_000),
        ("lstm", "wav2vec2", 768, 3_600_000),
    ],
)
def test_sizes_are_those_of_the_ussd_paper(name, kind, columns, published):
    net = build_backbone(name, input=kind, frames=120, columns=columns)
    assert sum(each.numel() for each in net.parameters()) == pytest.approx(published, rel=0.035)


def test_the_unrolled_lstm_has_torchs_outputs_and_gradients():
    ours, reference, steps = LSTMLayer(5, 7), nn.LSTM(5, 7, batch_first=True), torch.randn(2, 20, 5)
    reference.load_state_dict(
        {
            "weight_ih_l0": ours.from_input.weight,
            "bias_ih_l0": ours.from_input.bias,
            "weight_hh_l0": ours.from_state.weight,
            "bias_hh_l0": ours.from_state.bias,
        }
    )
    steps.requires_grad_()
    expected = reference(steps)[0]
    torch.testing.assert_close(ours(steps), expected)
    with torch.no_grad():
        torch.testing.assert_close(ours(steps), expected)
    in_torchs_order = [
        ours.from_input.weight,
        ours.from_state.weight,
        ours.from_input.bias,
        ours.from_state.bias,
    ]
    torch.testing.assert_close(
        torch.autograd.grad(ours(steps).sin().sum(), [steps, *in_torchs_order]),
        torch.autograd.grad(expected.sin().sum(), [steps, *reference.parameters()]),
    )


def test_attention_equals_torchs():
    ours, reference = SelfAttention(16, 4), nn.MultiheadAttention(16, 4, batch_first=True)
    reference.in_proj_weight, reference.in_proj_bias = ours.split.weight, ours.split.bias
    reference.out_proj = ours.merge
    steps = torch.randn(2, 9, 16)
    torch.testing.assert_close(ours(steps), reference(steps, steps, steps)[0])


def test_the_transformer_hears_the_order_of_frames():
    net, windows = build("transformer", "mel"), torch.randn(1, FRAMES, COLUMNS["mel"])
    assert (net(windows).embedding - net(windows.flip(1)).embedding).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("name", "kind", "columns", "cure"),
    [
        ("resnet", "mel", 64, "model.backbone to one of: whisper-tiny, whisper-clinical, compact"),
        ("compact", "raw", 320, "front_end.input to mel, or model.backbone to cnn-lstm or ecapa-tdnn."),
        ("mobilenetv3", "wav2vec2", 768, "front_end.input to mel, or model.backbone to transformer"),
        ("lstm", "mfcc", 13, "front_end.input to mel or wav2vec2 or compare16."),
        ("cnn-lstm", "raw", 16, "front_end.window_frames to 96 or more"),
        ("compact", "mel", 0, "at least 1"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cure(name, kind, columns, cure):
    with pytest.raises(SottovoceError) as refusal:
        build_backbone(name, input=kind, frames=64, columns=columns)
    assert cure in str(refusal.value)
