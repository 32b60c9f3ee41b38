"""What is left of a frozen pretrained encoder once its input has run it: the mean over time."""

from torch import Tensor

from sottovoce.models.backbones.base import Backbone, Encoded


class Pooled(Backbone):
    """It has no weights. Its windows are steps already, as ``models.inputs.pretrained`` gives them."""

    def forward(self, windows: Tensor) -> Encoded:
        """Pool (windows, steps, 128)."""
        return Encoded(windows, windows.mean(dim=1))
