"""The public teacher whose view of speech the encoder learns to copy: Whisper's early layers."""

import torch
from torch import Tensor
from torch.nn import functional

from sottovoce.models.downloads import fetching, optional_module

_LAYERS = 2


class WhisperTeacher:
    """Gives one vector every 20 ms from each of the first layers of a Whisper encoder."""

    def __init__(self, name: str) -> None:
        transformers = optional_module("transformers", extra="pretrain")
        with fetching(f"the teacher {name}"):
            self._encoder = transformers.WhisperModel.from_pretrained(name).encoder.eval()
        features = transformers.WhisperFeatureExtractor(feature_size=self._encoder.config.num_mel_bins)
        self._bank = torch.tensor(features.mel_filters, dtype=torch.float32).T

    @torch.no_grad()
    def __call__(self, samples: Tensor) -> Tensor:
        """Turn (clips, samples) into (clips, frames, layers x width). Gain changes nothing."""
        spectrum = torch.stft(samples, 400, 160, window=torch.hann_window(400), return_complex=True)
        bels = (self._bank @ spectrum[..., :-1].abs().square()).clamp(min=1e-20).log10()
        scaled = (bels - bels.amax((1, 2), keepdim=True)).clamp(min=-8) / 4 + 1.25
        # Whisper's own forward pass insists on 30 s of input, which would be mostly padding here.
        hidden = functional.gelu(self._encoder.conv2(functional.gelu(self._encoder.conv1(scaled)))).mT
        position = self._encoder.embed_positions.weight[: hidden.shape[1]]
        hidden, outputs = hidden + position, []
        for layer in self._encoder.layers[:_LAYERS]:
            result = layer(hidden, None)
            hidden = result[0] if isinstance(result, tuple) else result
            outputs.append(hidden)
        return torch.cat(outputs, dim=-1)
