"""The readout of the whisper-clinical encoder, fitted to public speech with no labels.

The default readout was fitted for emotion, and drops some of what a voice clinic needs. This one keeps its
88 speech values. In place of its 40 speaker values it describes voice quality, by the principal axes of what
the output of Whisper's first layer holds beyond the speech values.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sottovoce.audio.frontend import Floats, FrontEnd
from sottovoce.audio.windows import levelled
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.encoders.whisper import MODEL, WhisperClinical
from sottovoce.models.public import PublicWeights, public_weights
from sottovoce.models.quantize import rounded_weight
from sottovoce.pretraining.crops import Clip
from sottovoce.pretraining.readout import REFERENCE_EMBEDDINGS, SPEECH_VALUES
from sottovoce.pretraining.voices import crop_views
from sottovoce.progress import Progress

_QUALITY_VALUES = WIDTH - SPEECH_VALUES
_LAYER_AXES = 256
_WHITENING = 0.3  # each axis of the layer is scaled by its variance to minus this power
_HELD_SHARE = 0.1  # of the crops, are also made into held sounds
_AT_ONCE = 8


@torch.no_grad()
def clinical_weights(
    clips: Sequence[Clip],
    provenance: dict[str, Any],
    *,
    crops: int,
    rng: np.random.Generator,
    progress: Progress,
) -> PublicWeights:
    """Return the tensors that replace those of the shipped whisper-tiny weights."""
    front_end = FrontEnd()
    encoder = WhisperClinical(front_end.mels)
    public_weights("public", "whisper-tiny").load_into(encoder, "model.encoder")
    speech: list[Tensor] = []
    held: list[Tensor] = []
    batches = range(0, crops, _AT_ONCE)
    for _ in progress.track(batches, "Encoding crops", len(batches)):
        chosen = [clips[index] for index in rng.integers(len(clips), size=_AT_ONCE)]
        windows = np.array([crop_views(clip, 1.0, False, (), rng)[0] for clip in chosen])
        speech.append(_pooled(encoder, windows))
        if rng.random() < _HELD_SHARE or not held:
            held.append(_pooled(encoder, levelled(np.array([_held(one, rng) for one in windows]), front_end)))
    values = torch.cat(speech)
    mean = values.mean(dim=0)
    weight = rounded_weight(_axes(values - mean, encoder.readout.weight[:SPEECH_VALUES, :, 0]).T, 8)
    tensors = {
        "model.encoder.readout.weight": weight[..., None],
        "model.encoder.readout.bias": -weight @ mean,
        "embeddings": (values[:REFERENCE_EMBEDDINGS] - mean) @ weight.T,
        "quality axes": (torch.arange(WIDTH) >= SPEECH_VALUES).float(),
        "held vowel": (torch.cat(held).mean(dim=0) - mean) @ weight.T,
    }
    return PublicWeights(tensors, front_end, provenance)


def _pooled(encoder: WhisperClinical, windows: Floats) -> Tensor:
    values, weights = encoder.activations(torch.from_numpy(windows))
    return (values * weights).mean(dim=1)


def _held(window: Floats, rng: np.random.Generator) -> Floats:
    """Return decibels that stand in for a held vowel: the frames around a window's loudest, at random."""
    loudest = int(window.mean(axis=1).argmax())
    frames = np.clip(loudest + rng.integers(2, size=len(window)), 0, len(window) - 1)
    return window[frames] * np.float32(20)


def _axes(values: Tensor, default_speech: Tensor) -> Tensor:
    """Return (values, 128) axes, on which the public speech has a variance of 1 on average."""
    speech = default_speech.T.clone()
    speech[:MODEL] = 0  # the default encoder has its stem here
    variances, layer_axes = _principal_axes(values[:, :MODEL], _LAYER_AXES)
    layer = torch.zeros(values.shape[1], _LAYER_AXES)
    layer[:MODEL] = layer_axes * variances**-_WHITENING
    explained = torch.linalg.lstsq((values @ speech).double(), (values @ layer).double(), driver="gelsd")
    residual = layer - speech @ explained.solution.float()
    quality = residual @ _principal_axes(values @ residual, _QUALITY_VALUES)[1]
    return torch.cat([_at_total_variance(axes, values, axes.shape[1]) for axes in (speech, quality)], dim=1)


def _principal_axes(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    variances, axes = torch.linalg.eigh(values.double().T.cov())
    largest = variances.flip(0)[:count].clamp(min=variances[-1] * 1e-6)
    return largest.float(), axes.flip(1)[:, :count].float()


def _at_total_variance(axes: Tensor, values: Tensor, total: float) -> Tensor:
    return axes * (total / (values @ axes).var(dim=0).sum()).sqrt()
