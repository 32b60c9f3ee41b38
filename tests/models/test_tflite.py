import copy

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from torch import nn

from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.registry import build_backbone
from sottovoce.models.tflite.encoder import can_export, encoder_tflite

EXPORTED = ["whisper-tiny", "whisper-clinical", "compact", "mobilenetv3"]


def backbone(name, frames=64, columns=64):
    """Biases and norms are moved off their starting values, which would hide one that was left out."""
    torch.manual_seed(0)
    net = build_backbone(name, input="mel", frames=frames, columns=columns)
    with torch.no_grad():
        for parameter in net.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return net.requires_grad_(False)


def windows(frames=64, columns=64, count=8):
    """Each has a spectrum and a loudness contour of its own, on the scale of levelled log-mels."""
    random = np.random.default_rng(0)
    shapes = [(count, frames, columns), (count, 1, columns), (count, frames, 1)]
    return sum(0.5 * random.standard_normal(shape) for shape in shapes).clip(-2, 2).astype(np.float32)


def run(content, batch):
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    (taken,), (given,) = interpreter.get_input_details(), interpreter.get_output_details()
    assert (taken["dtype"], tuple(taken["shape"])) == (np.float32, (1, *batch.shape[1:]))
    assert (given["dtype"], tuple(given["shape"])) == (np.float32, (1, 128))
    outputs = []
    for window in batch:
        interpreter.set_tensor(taken["index"], window[None])
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(given["index"])[0])
    return np.stack(outputs)


def embed(net, batch):
    return net(torch.from_numpy(batch)).embedding.numpy()


def rounded(net):
    net = copy.deepcopy(net)
    for layer in net.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d):
            rows = layer.weight.flatten(1)
            scale = rows.abs().amax(dim=1, keepdim=True) / 127
            rows.copy_(((rows / scale).round() * scale).nan_to_num())
    return net


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTED)
@pytest.mark.parametrize("shape", [(64, 64), (64, 96), (37, 41), (120, 80), (8, 16)])
def test_the_file_equals_torch_with_the_same_rounded_weights(name, shape):
    net, batch = backbone(name, *shape), windows(*shape, count=3)
    np.testing.assert_allclose(run(encoder_tflite(net, *shape), batch), embed(rounded(net), batch), atol=1e-4)


@pytest.mark.parametrize("name", EXPORTED)
def test_rounding_keeps_what_tells_windows_apart(name):
    net, batch = backbone(name), windows()
    exact, exported = embed(net, batch), run(encoder_tflite(net, 64, 64), batch)
    exact, exported = (torch.from_numpy(each - each.mean(axis=0)) for each in (exact, exported))
    assert torch.cosine_similarity(exact, exported).min() > 0.99


@pytest.mark.parametrize("name", EXPORTED)
def test_the_same_weights_give_the_same_small_file(name):
    content = encoder_tflite(backbone(name), 64, 64)
    assert content == encoder_tflite(backbone(name), 64, 64)
    assert len(content) < (4_400_000 if name.startswith("whisper") else 560_000)


def test_a_channel_of_zeros_survives():
    net, batch = backbone("compact"), windows(count=2)
    net.stem.weight[3] = 0
    np.testing.assert_allclose(run(encoder_tflite(net, 64, 64), batch), embed(rounded(net), batch), atol=1e-4)


@pytest.mark.parametrize("name", ["transformer", "cnn-lstm", "ecapa-tdnn", "lstm"])
def test_a_backbone_that_cannot_go_to_a_device_says_so(name):
    net = backbone(name)
    assert not can_export(net)
    with pytest.raises(SottovoceError, match="compact, mobilenetv3"):
        encoder_tflite(net, 64, 64)


def test_diverged_weights_are_refused():
    net = backbone("compact")
    net.stem.weight[0, 0, 0] = torch.nan
    with pytest.raises(SottovoceError, match=r"stem\.weight is not finite"):
        encoder_tflite(net, 64, 64)
