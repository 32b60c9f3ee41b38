"""What is left of a frozen pretrained encoder once its input has run it: the mean over time."""

from torch import Tensor

from sottovoce.models.encoders.base import Backbone, Encoded


class Pooled(Backbone):
    """It has no weights. Its windows are steps already, as ``models.inputs.pretrained`` gives them."""

    @classmethod
    def for_input(cls, kind: str, columns: int) -> "Pooled":
        """Return the encoder, which has no weights."""
        return cls()

    def forward(self, windows: Tensor) -> Encoded:
        """Pool (windows, steps, 128)."""
        return Encoded(windows, windows.mean(dim=1))
