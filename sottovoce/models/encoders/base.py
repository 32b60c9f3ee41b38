"""What every encoder offers to the rest of the model."""

from typing import NamedTuple, Self

from torch import Tensor, nn

from sottovoce.models.encoders.registry import EncoderSpec

WIDTH = 128


class Encoded(NamedTuple):
    """An encoder's view of some windows."""

    steps: Tensor  # (windows, time steps, WIDTH), before pooling
    embedding: Tensor  # (windows, WIDTH)


class Backbone(nn.Module):
    """An encoder that is safe under DP: no buffer learns, and no window's output depends on another's.

    It runs under ``torch.func.vmap`` and draws no random numbers. Its weights are all in layers that
    ``privacy.layers`` has a rule for, and reach the output only through calls of those layers.
    """

    cells_at_once = 300_000  # of input in one training pass, whose activations must all be kept
    spec: EncoderSpec | None = None  # the registry's entry that built it

    @classmethod
    def for_input(cls, kind: str, columns: int) -> Self:
        """Return the encoder for frames of this kind and width."""
        return cls(columns)

    def forward(self, windows: Tensor) -> Encoded:
        """Encode (windows, frames, columns)."""
        raise NotImplementedError
