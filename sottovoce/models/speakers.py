"""Frozen public speaker models, behind one interface."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sottovoce.audio.cache import CacheEntry, FeatureCache
from sottovoce.audio.frontend import SAMPLE_RATE, Floats, fixed_blocks
from sottovoce.audio.sources import Source
from sottovoce.audio.windows import cut, levelled, window_starts
from sottovoce.errors import SottovoceError
from sottovoce.models.downloads import fetching, model_file, optional_module
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.encoders.compact import Compact
from sottovoce.models.pickles import converted_weights
from sottovoce.models.public import PublicWeights, public_weights
from sottovoce.models.text import fixed_projection

ECAPA = "speechbrain/spkrec-ecapa-voxceleb"
_HEARD_SECONDS = 20
_HEARD_WINDOWS = 4

Network = Callable[[Tensor], Tensor]  # (clips, samples) to unit vectors


class SpeakerModel:
    """Describes the voice of each recording in 128 values, the most telling first."""

    name: str
    needs_waveform: bool
    moment: Tensor  # the mean of e e' over public voices, or zeros where none were measured

    def embed(self, sources: Sequence[Source], cache: FeatureCache) -> Floats:
        """Return (recordings, 128) for one person's recordings."""
        raise NotImplementedError


class Distilled(SpeakerModel):
    """The shipped model: a head on the compact encoder, so it needs only log-mels."""

    needs_waveform = False

    def __init__(self, public: PublicWeights) -> None:
        self.name = f"shipped (distilled from {public.provenance['speaker_teacher']})"
        self.moment = public.tensors["speaker.moment"]
        self._public = public
        self._encoder, self._head = Compact(public.front_end.mels), nn.Linear(WIDTH, WIDTH)
        self._encoder.load_state_dict(public.under("model.encoder"))
        self._head.load_state_dict(public.under("speaker.head"))

    @torch.no_grad()
    def of_windows(self, windows: Floats) -> Tensor:
        """Return (windows, 128) for levelled log-mels."""
        return self._head(self._encoder(torch.from_numpy(windows)).embedding)

    def embed(self, sources: Sequence[Source], cache: FeatureCache) -> Floats:
        """Return (recordings, 128), from a few windows of each."""
        windows = [self._windows(entry) for entry in cache.fill(sources, self._public.front_end)]
        voices = self.of_windows(np.concatenate(windows)).split([len(rows) for rows in windows])
        return torch.stack([rows.sum(dim=0) / max(len(rows), 1) for rows in voices]).numpy()

    def _windows(self, entry: CacheEntry | Exception) -> Floats:
        front_end = self._public.front_end
        if not isinstance(entry, CacheEntry):
            return np.empty((0, front_end.window_frames, front_end.mels), np.float32)
        features = entry.load()
        starts = window_starts(features.voiced, front_end)
        spread = starts[len(starts) // (2 * _HEARD_WINDOWS) :: max(2, len(starts) // _HEARD_WINDOWS)]
        return levelled(cut(features.frames, spread, front_end.window_frames), front_end)


class FromWaveform(SpeakerModel):
    """A published model, with its output brought to 128 values by a fixed public projection."""

    needs_waveform = True

    def __init__(self, name: str, public: PublicWeights) -> None:
        self.name = name
        self._network = speaker_network(name)
        self._public = public
        self._fitted = public.under("speaker") if name == public.provenance["speaker_teacher"] else {}
        self.moment = self._fitted.get("moment", torch.zeros(WIDTH, WIDTH))

    def embed(self, sources: Sequence[Source], cache: FeatureCache) -> Floats:
        """Return (recordings, 128), from the start of each."""
        entries = cache.fill(sources, self._public.front_end)
        voices = np.array([self._cached(s, entry, cache) for s, entry in zip(sources, entries, strict=True)])
        if not self._fitted:
            return voices @ fixed_projection(voices.shape[1])
        return (voices - self._fitted["mean"].numpy()) @ self._fitted["axes"].numpy()

    def _cached(self, source: Source, entry: CacheEntry | Exception, cache: FeatureCache) -> np.ndarray:
        def compute() -> Floats:
            samples = next(fixed_blocks(source.samples(), _HEARD_SECONDS * SAMPLE_RATE))
            return self._network(torch.tensor(samples)[None])[0].numpy()

        if not isinstance(entry, CacheEntry):
            raise SottovoceError(f"A recording changed while it was being read: {entry}")
        return np.array(cache.derived(entry, f"speaker 1 {self.name}", compute))


def speaker_model(name: str, public: PublicWeights) -> SpeakerModel:
    """Return ``shipped``, ``resemblyzer`` or ``ecapa``."""
    public = public if public.under("speaker") else public_weights("public")  # only compact's files hold one
    return Distilled(public) if name == "shipped" else FromWaveform(name, public)


@cache
def speaker_network(name: str) -> Network:
    """Load ``resemblyzer`` or ``ecapa``. Gain changes neither's output."""
    network = Resemblyzer() if name == "resemblyzer" else _ecapa()

    @torch.no_grad()
    def embed(samples: Tensor) -> Tensor:
        at_minus_30_db = samples * (10**-1.5 / samples.std(dim=1, keepdim=True).clamp(min=1e-12))
        return functional.normalize(network(at_minus_30_db), dim=1)

    return embed


def published_weights(name: str) -> Path:
    """Return the published pickle of ``resemblyzer`` or ``ecapa``, fetched if need be."""
    if name == "ecapa":
        with fetching(ECAPA, "speaker model"):
            return model_file(ECAPA, "embedding_model.ckpt")
    package = importlib.util.find_spec("resemblyzer")
    if package is None or package.origin is None:
        raise SottovoceError("Resemblyzer's weights are not here. Run pip install --no-deps resemblyzer.")
    return Path(package.origin).with_name("pretrained.pt")


def _ecapa() -> Network:
    """Build SpeechBrain's network here. Its own loader would run a downloaded YAML file as code."""
    models = optional_module("speechbrain.lobes.models.ECAPA_TDNN", extra="ecapa")
    filter_bank = optional_module("speechbrain.lobes.features", extra="ecapa").Fbank(n_mels=80)
    network = models.ECAPA_TDNN(input_size=80, channels=[1024, 1024, 1024, 1024, 3072], lin_neurons=192)
    network.load_state_dict(converted_weights(published_weights("ecapa")))
    network.eval()

    def embed(samples: Tensor) -> Tensor:
        mels = filter_bank(samples)
        return network(mels - mels.mean(dim=1, keepdim=True))[:, 0]

    return embed


class Resemblyzer(nn.Module):
    """Runs Resemblyzer's weights without importing it, since it needs libraries that no longer install."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(40, 256, 3, batch_first=True)
        self.linear = nn.Linear(256, 256)
        stored = converted_weights(published_weights("resemblyzer"), "model_state")
        self.load_state_dict({name: stored[name] for name in self.state_dict()})
        audio = optional_module("transformers.audio_utils", extra="text")
        self.bank = torch.tensor(
            audio.mel_filter_bank(201, 40, 0, 8000, SAMPLE_RATE, "slaney", "slaney")
        ).float()

    def forward(self, samples: Tensor) -> Tensor:
        """Turn (clips, samples) into (clips, 256)."""
        spectrum = torch.stft(samples, 400, 160, window=torch.hann_window(400), return_complex=True)
        mel = spectrum.abs().square().mT @ self.bank
        parts = mel.unfold(1, min(160, mel.shape[1]), 80).mT  # it was trained on 1.6 s at a time
        voices = self.linear(self.lstm(parts.flatten(0, 1))[1][0][-1]).relu()
        return functional.normalize(voices, dim=1).unflatten(0, parts.shape[:2]).mean(dim=1)
