"""Whisper-tiny's published weights, rewritten for our front end."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sottovoce.audio.frontend import SAMPLE_RATE, FrontEnd, mel_bank
from sottovoce.errors import SottovoceError
from sottovoce.models.downloads import fetching, optional_module
from sottovoce.models.encoders.whisper import HEADS, HIDDEN, MODEL, WhisperTiny
from sottovoce.models.quantize import weight_levels

_PEAK = 1.25  # of Whisper's own input, for speech at a usual level
# Five frames at Whisper's 10 ms hop, from three at ours.
_BETWEEN = torch.tensor([[1, 0, 0], [0.5, 0.5, 0], [0, 1, 0], [0, 0.5, 0.5], [0, 0, 1]])
_LEVEL_STEP = 4  # with every fourth INT8 level in use, a bundle deflates to under 3 MB
_DAMPING = 1e-3


@torch.no_grad()
def converted(name: str, front_end: FrontEnd) -> WhisperTiny:
    """Return an encoder with the published model's first two layers, and no readout yet."""
    transformers = optional_module("transformers", extra="pretrain")
    with fetching(name, "teacher"):
        published = transformers.WhisperModel.from_pretrained(name, use_safetensors=True).encoder.float()
    shape = published.config
    if (shape.d_model, shape.encoder_ffn_dim, shape.encoder_attention_heads) != (MODEL, HIDDEN, HEADS):
        raise SottovoceError(f"{name}: is not of Whisper-tiny's size. Leave --teacher out.")
    bank = transformers.WhisperFeatureExtractor(shape.num_mel_bins, SAMPLE_RATE).mel_filters
    bands, offsets = _bands(bank, mel_bank(front_end.fft_samples, front_end.mels))
    first, second, fed = published.conv1, published.conv2, published.layers[0].fc2
    layers = {
        "stem": (
            torch.cat(
                [torch.einsum("obk,bm,kt->omt", first.weight, bands, t) for t in _BETWEEN.unfold(0, 3, 1).mT]
            ),
            (first.bias + first.weight.sum(dim=2) @ offsets).repeat(3),
        ),
        "join": (second.weight.mT.flatten(1), second.bias),
        "narrow": (fed.weight, fed.bias),
    }
    for ours, layer in zip(("first", "second"), published.layers, strict=False):
        attention, norm = layer.self_attn, layer.self_attn_layer_norm
        layers |= {
            f"{ours}.query": _after(norm, attention.q_proj, (MODEL // HEADS) ** -0.5),
            f"{ours}.key": _after(norm, attention.k_proj),
            f"{ours}.value": _after(norm, attention.v_proj),
            f"{ours}.merge": (attention.out_proj.weight, attention.out_proj.bias),
            f"{ours}.widen": _after(layer.final_layer_norm, layer.fc1),
        }
    encoder = WhisperTiny(front_end.mels).requires_grad_(False)
    for ours, (weight, bias) in layers.items():
        wanted = encoder.get_parameter(f"{ours}.weight").shape
        encoder.get_submodule(ours).load_state_dict({"weight": weight.reshape(wanted), "bias": bias})
    return encoder


def _bands(theirs: np.ndarray, ours: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the matrix and offsets that turn our levelled bands into Whisper's, by interpolation."""
    their_centres, our_centres = (np.arange(len(bank)) @ bank / bank.sum(axis=0) for bank in (theirs, ours))
    between = np.array([np.interp(their_centres, our_centres, band) for band in np.eye(ours.shape[1])]).T
    bels = np.log10(theirs.sum(axis=0)) - between @ np.log10(ours.sum(axis=0))  # its filters have equal areas
    bels -= bels[5:20].mean()  # a peak is mostly in these bands
    # Its unit is 40 dB. Ours is 20 dB, with the peak at 2.
    return torch.tensor(between / 2).float(), torch.tensor(bels / 4 + _PEAK - 1).float()


def _after(norm: nn.LayerNorm, layer: nn.Linear, scale: float = 1) -> tuple[Tensor, Tensor]:
    """Return a layer's weights with the gain and bias of the norm before it."""
    return scale * layer.weight * norm.weight, scale * layer(norm.bias)


@torch.no_grad()
def round_weights(encoder: WhisperTiny, windows: Tensor) -> None:
    """Round all but the readout to levels that the export keeps exactly, given some public windows."""
    layers = [layer for layer in encoder.modules() if isinstance(layer, nn.Conv1d)][:-1]
    moments = {layer: torch.zeros((layer.weight[0].numel(),) * 2) for layer in layers}

    def note(layer: Any, inputs: tuple[Tensor]) -> None:
        rows = inputs[0].unfold(2, layer.kernel_size[0], 1).transpose(1, 2).flatten(2).flatten(0, 1)
        moments[layer] += rows.T @ rows

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        for some in windows.split(8):
            encoder.activations(some)
    for layer, moment in moments.items():
        layer.weight.copy_(_gptq(layer.weight.flatten(1), moment.double()).view_as(layer.weight))


def _gptq(weight: Tensor, moment: Tensor) -> Tensor:
    """GPTQ (Frantar and colleagues, 2022): round a column at a time, and let the rest make up its error."""
    order = moment.diag().argsort(descending=True)
    moment = moment[order][:, order] + _DAMPING * moment.diag().mean() * torch.eye(len(order))
    spreading = torch.linalg.cholesky(moment.inverse(), upper=True).float()
    levels, scale = weight_levels(weight, 8)
    peaks = levels.T[order].abs() == 127  # these stay, since the export takes each row's scale from them
    left, rounded = (weight / scale).T[order].contiguous(), levels.T[order].contiguous()
    for column, spread in enumerate(spreading):
        nearest = ((left[column] / _LEVEL_STEP).round() * _LEVEL_STEP).clamp(-127, 127)
        rounded[column] = torch.where(peaks[column], rounded[column], nearest)
        left[column:].addr_(spread[column:], (rounded[column] - left[column]) / spread[column])
    return rounded[order.argsort()].T * scale
