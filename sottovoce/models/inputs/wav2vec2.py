"""The last hidden state of a frozen, public wav2vec 2.0 model."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

from sottovoce.audio.frontend import Floats, FrontEnd
from sottovoce.errors import SottovoceError
from sottovoce.models.downloads import fetching, local_folder, optional_module, safetensors_files
from sottovoce.models.inputs.waveform import WaveformInput, nearest_rows, standardised

_TRAINING_ONLY = {"masked_spec_embed"}


class Wav2Vec2(WaveformInput):
    """Each chunk is standardised before the model gets it, which removes microphone gain."""

    stored_as = np.float16

    def __init__(self, front_end: FrontEnd, model: str) -> None:
        self._model = _load(model)
        config = self._model.config
        self._stride = math.prod(config.conv_stride)
        self._span = 1 + sum(
            (kernel - 1) * math.prod(config.conv_stride[:depth])
            for depth, kernel in enumerate(config.conv_kernel)
        )
        super().__init__(front_end, columns=config.hidden_size, identity=f"wav2vec2 1 {_digest(self._model)}")

    def level(self, windows: np.ndarray) -> np.ndarray:
        """Give each window a mean of 0 and a deviation of 1, since models differ in scale."""
        return standardised(windows, axis=(1, 2))

    def _describe(self, samples: Floats, centres: np.ndarray) -> np.ndarray:
        padded = np.pad(standardised(samples), self._span // 2)
        # The model draws random numbers even when it uses none. A cold cache must not shift a seeded run.
        with torch.inference_mode(), torch.random.fork_rng(devices=[]):
            states = self._model(torch.from_numpy(padded)[None]).last_hidden_state[0]
        return nearest_rows(states.numpy(), centres, self._stride)


def wav2vec2_columns(model: str) -> int:
    """Return a model's width, from its configuration alone."""
    return int(_config(model).hidden_size)


def _config(model: str) -> Any:
    with _loading(model) as transformers:
        config = transformers.AutoConfig.from_pretrained(
            local_folder(model) or model, trust_remote_code=False
        )
    if config.model_type != "wav2vec2" or config.add_adapter:
        raise SottovoceError(
            f"{model} is not a plain wav2vec2 model. "
            "Set front_end.wav2vec2_model to one, such as facebook/wav2vec2-base-960h."
        )
    return config


def _load(model: str) -> Any:
    """A study names the model, so neither a pickle nor code is accepted from it."""
    config = _config(model)
    with _loading(model) as transformers, torch.random.fork_rng(devices=[]):
        loaded, report = transformers.Wav2Vec2Model.from_pretrained(
            safetensors_files(model)[0].parent,
            config=config,
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
        )
    if missing := sorted(set(report["missing_keys"]) - _TRAINING_ONLY):
        raise SottovoceError(
            f"{model} lacks {len(missing)} of its weights, such as {missing[0]}. "
            "Download it again, or set front_end.wav2vec2_model to another."
        )
    return loaded.eval()


@contextmanager
def _loading(model: str) -> Iterator[ModuleType]:
    """Give the library, without its progress bar or its warning about the recogniser that we leave out."""
    transformers = optional_module("transformers", extra="text")
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with fetching(model, "wav2vec2 model"):
            yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _digest(model: Any) -> str:
    """Hash what the model computes, since a name or a folder can come to hold other weights."""
    digest = hashlib.sha256(model.config.to_json_string().encode())
    for name, weight in sorted(model.state_dict().items()):
        if name not in _TRAINING_ONLY:
            digest.update(weight.contiguous().numpy().data)
    return digest.hexdigest()
