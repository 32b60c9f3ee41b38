"""The first layers of a frozen Whisper, wav2vec 2.0, HuBERT or WavLM.

The class is chosen here and filled from the very files that were hashed. So nothing in a model's folder can
name code to run, a pickle or other weights.
"""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional

from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.errors import SottovoceError
from sottovoce.models.downloads import (
    fetching,
    model_file,
    optional_module,
    require_digest,
    safetensors_files,
    weights_digest,
)
from sottovoce.models.inputs.waveform import standardised

_FAMILIES = {"whisper": "Whisper", "wav2vec2": "Wav2Vec2", "hubert": "Hubert", "wavlm": "WavLM"}
_OLD_NAMES = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}
_FFT, _HOP = 400, 160  # Whisper's
_UNIT_BELS, _FLOOR_BELS, _PEAK = 4, 8, 1.25  # its scale, with the peak where ordinary speech has it


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a model is, from its configuration and a hash of its files. No weight is loaded for it."""

    name: str
    files: tuple[Path, ...]
    sha256: str
    config: str  # as JSON
    family: str
    depth: int

    @property
    def identity(self) -> str:
        """It changes whenever the model would give other numbers."""
        return f"{self.sha256} {hashlib.sha256(self.config.encode()).hexdigest()}"


def describe(name: str, sha256: str | None = None) -> Description:
    """Find a model by hub name or folder, fetching it if need be. Refuse it if it has another ``sha256``."""
    optional_module("huggingface_hub", extra="pretrained")
    with fetching(name):
        config = json.loads(model_file(name, "config.json").read_bytes())
        if (family := config.get("model_type")) not in _FAMILIES or config.get("add_adapter"):
            raise SottovoceError(
                f"{name} is not a plain Whisper, wav2vec2, HuBERT or WavLM model. "
                "Give one, such as openai/whisper-base."
            )
        depth = int(config["encoder_layers" if family == "whisper" else "num_hidden_layers"])
        files = safetensors_files(name)
        require_digest(name, found := weights_digest(files), sha256)
    settings = json.dumps(config, sort_keys=True)
    return Description(
        name=name, files=tuple(files), sha256=found, config=settings, family=family, depth=depth
    )


class PretrainedNetwork(nn.Module):
    """Turns (windows, samples) at 16 kHz into (windows, steps, ``width``). Gain changes nothing."""

    width: int
    longest_seconds = math.inf

    def forward(self, samples: Floats) -> Tensor:
        """Return the last layer's states, about one every 20 ms."""
        raise NotImplementedError


@lru_cache(maxsize=2)
def load_network(model: Description, layer: int) -> PretrainedNetwork:
    """Return a model as far as ``layer``, which is 0 for its convolutions alone. The rest is never read."""
    transformers = optional_module("transformers", extra="pretrained")
    with fetching(model.name), torch.random.fork_rng(devices=[]):
        kind = getattr(transformers, f"{_FAMILIES[model.family]}Config")
        given, known = json.loads(model.config), kind().to_dict().keys() - {"architectures", "dtype"}
        config = kind(**{key: given[key] for key in given if key in known and not key.startswith("_")})
        config._attn_implementation = "eager" if model.family == "wavlm" else "sdpa"
        network = (_Whisper if model.family == "whisper" else _Wav2Vec2)(transformers, config, layer)
        network.encoder.load_state_dict(_weights(model, network.encoder), assign=True)
    return network.eval().requires_grad_(False)


def _weights(model: Description, encoder: nn.Module) -> dict[str, Tensor]:
    prefixes = ("model.encoder.", "encoder.") if model.family == "whisper" else (f"{model.family}.", "")
    wanted, found = list(encoder.state_dict()), {}
    names = {prefix + name: name for prefix in prefixes for name in wanted}
    names |= {stored.replace(*pair): name for stored, name in names.items() for pair in _OLD_NAMES.items()}
    for path in model.files:
        with safe_open(path, "pt") as file:
            for stored in names.keys() & file.keys():
                found[names[stored]] = file.get_tensor(stored).to(torch.float32, copy=True)
    if missing := [name for name in wanted if name not in found]:
        raise SottovoceError(
            f"{model.name} lacks {len(missing)} of its weights, such as {missing[0]}. Download it again."
        )
    return found


class _Whisper(PretrainedNetwork):
    def __init__(self, transformers: Any, config: Any, layer: int) -> None:
        super().__init__()
        whole, config.encoder_layers = layer == config.encoder_layers, layer
        with torch.device("meta"):
            self.encoder = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
        if not whole:
            self.encoder.layer_norm = nn.Identity()
        self.width, self.longest_seconds = (
            config.d_model,
            config.max_source_positions * 2 * _HOP / SAMPLE_RATE,
        )
        bank = transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins).mel_filters
        self._bank = torch.tensor(bank, dtype=torch.float32).T

    def forward(self, samples: Floats) -> Tensor:
        scaled, hann = torch.from_numpy(standardised(samples, axis=(1,))), torch.hann_window(_FFT)
        power = torch.stft(scaled, _FFT, _HOP, window=hann, return_complex=True)[..., :-1].abs().square()
        bels = (self._bank @ power).clamp(min=1e-24).log10()
        mels = (bels - bels.amax((1, 2), keepdim=True)).clamp(min=-_FLOOR_BELS) / _UNIT_BELS + _PEAK
        # Whisper's own forward pass insists on 30 s of input, which would be mostly padding here.
        hidden = functional.gelu(self.encoder.conv2(functional.gelu(self.encoder.conv1(mels)))).mT
        hidden = hidden + self.encoder.embed_positions.weight[: hidden.shape[1]]
        for layer in self.encoder.layers:
            result = layer(hidden, None)
            hidden = result[0] if isinstance(result, tuple) else result
        return self.encoder.layer_norm(hidden)


class _Wav2Vec2(PretrainedNetwork):
    """HuBERT and WavLM are built alike."""

    def __init__(self, transformers: Any, config: Any, layer: int) -> None:
        super().__init__()
        whole, config.num_hidden_layers = layer == config.num_hidden_layers, layer
        config.mask_time_prob = config.mask_feature_prob = 0.0  # leaves out a weight that only training uses
        self.encoder = getattr(transformers, f"{_FAMILIES[config.model_type]}Model")(config)
        if config.do_stable_layer_norm and not whole:  # there it follows the last layer
            self.encoder.encoder.layer_norm = nn.Identity()
        self.width = config.hidden_size

    def forward(self, samples: Floats) -> Tensor:
        # The model draws random numbers even when it uses none. A cold cache must not shift a seeded run.
        with torch.random.fork_rng(devices=[]):
            return self.encoder(torch.from_numpy(standardised(samples, axis=(1,)))).last_hidden_state


@torch.inference_mode()
def pooled_states(network: PretrainedNetwork, samples: Floats, steps: int) -> np.ndarray:
    """Return (windows, steps, width): the mean state of each of ``steps`` equal parts of each window."""
    return functional.adaptive_avg_pool1d(network(samples).mT, steps).mT.numpy()
