"""From a trained model to the tensors that the runtime reads."""

from collections.abc import Callable
from dataclasses import fields

import numpy as np
import torch
from torch import Tensor, nn

from sottovoce.audio.frontend import Floats
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.heads import TaskHead
from sottovoce.models.quantize import weight_levels
from sottovoce.models.voice import VoiceModel
from sottovoce.runtime.codes import FLOAT_BITS, pack_nibbles
from sottovoce.runtime.heads import Architecture, Heads, HeadSettings
from sottovoce.study.schema import Voting

_DROPOUT_MASKS, _DROPOUT = 10, 0.1
_UNSURE_PERCENTILE = 88


def head_settings(model: VoiceModel, voting: Voting) -> HeadSettings:
    """Return how the runtime is to run this model."""
    shape = {field.name: getattr(model.settings, field.name) for field in fields(Architecture)}
    return HeadSettings(
        task_list=model.task_list,
        architecture=Architecture(**shape),
        state_bits=model.settings.state_bits,
        state_norm=model.settings.state_norm,
        fusion=model.settings.fusion,
        dynamic_precision=model.settings.dynamic_precision,
        voting=voting.rule,
    )


@torch.no_grad()
def head_tensors(model: VoiceModel, public_embeddings: Callable[[], Floats]) -> dict[str, np.ndarray]:
    """Return everything after the encoder. Dynamic precision takes its threshold from public speech."""
    tensors = {"adapter.down": model.adapter.down, "adapter.up": model.adapter.up}
    tensors |= {f"trait.{name}": value.half() for name, value in model.trait.named_parameters()}
    if model.fusion:
        tensors |= dict(model.fusion.named_parameters(prefix="fusion"))
    for task, head in model.heads.items():
        tensors |= _task_tensors(f"heads.{task}", head)
    arrays = {name: value.detach().contiguous().numpy().copy() for name, value in tensors.items()}
    arrays |= _state_arrays(model)
    if model.settings.dynamic_precision:
        kept = np.random.default_rng(0).random((_DROPOUT_MASKS, WIDTH)) >= _DROPOUT
        arrays["precision.masks"] = (kept / (1 - _DROPOUT)).astype(np.float32)
        doubt = Heads(arrays, head_settings(model, Voting())).uncertainty(public_embeddings())
        arrays["precision.threshold"] = np.percentile(doubt, [_UNSURE_PERCENTILE]).astype(np.float32)
    return arrays


def torch_encoder(model: VoiceModel) -> Callable[[Floats], Floats]:
    """Return the float encoder as a function on arrays, for a model that has no ``.tflite`` form."""

    @torch.no_grad()
    def encode(windows: Floats) -> Floats:
        return model.encoder(torch.from_numpy(windows)).embedding.numpy()

    return encode


def _task_tensors(prefix: str, head: nn.Module) -> dict[str, Tensor]:
    """Widen a head's first layers to the whole code, so that the runtime need not know what each reads."""
    tensors: dict[str, Tensor] = dict(head.named_parameters(prefix=prefix))
    if isinstance(head, TaskHead):
        for name in tensors.keys() & {f"{prefix}.direct.weight", f"{prefix}.hidden.weight"}:
            tensors[name] = tensors[name] @ head.reads
    return tensors


def _state_arrays(model: VoiceModel) -> dict[str, np.ndarray]:
    bits, place = model.settings.state_bits, model.state.place
    weight, bias = (place.T @ part for part in model.state.affine())
    weight = weight * model.centre.gain
    stored: np.ndarray
    if bits == FLOAT_BITS:
        stored, scale = weight.half().numpy(), torch.ones(len(weight))
    else:
        levels, scale = weight_levels(weight, bits)
        stored = levels.to(torch.int8).numpy()
    run = torch.from_numpy(stored).float() * scale.reshape(-1, 1)
    bias = bias - run @ model.centre.mean  # so that a device needs no centre
    return {
        "state.weight": pack_nibbles(stored) if bits <= 4 else stored,
        "state.scale": scale.flatten().numpy(),
        "state.bias": (bias + model.state.dither).numpy(),
        "state.live": model.state.live.numpy(),
    }
