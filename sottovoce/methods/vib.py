"""InfoShield's variational information bottleneck."""

import torch
from torch import Tensor, nn

from sottovoce.methods.objective import Objective, Person, Settings, Setup
from sottovoce.models.encoders.base import WIDTH
from sottovoce.runtime.codes import STATE_VALUES

_FIRST_LOG_SPREAD = -1.5
_LOG_SPREAD_LIMITS = (-6.0, 2.0)


class Vib(Objective):
    """In training the state is a Gaussian sample, and pays for its distance from a standard normal.

    A value that the tasks do not need then shrinks under one quantization step. A device uses the mean.
    """

    name = "vib"
    uses_encoder = False
    uses_steps = False

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.log_spread = nn.Parameter(torch.full((STATE_VALUES,), _FIRST_LOG_SPREAD))
        self.core = nn.Linear(WIDTH, STATE_VALUES, bias=False)  # lets the spread depend on the input
        nn.init.zeros_(self.core.weight)

    def noise_size(self, windows: int) -> int:
        """One sample a window."""
        return windows * STATE_VALUES

    def perturb(self, state: Tensor, embedding: Tensor, noise: Tensor) -> Tensor:
        """Sample around the state."""
        return state + self._log_spread(embedding).exp() * noise.reshape(state.shape)

    def loss(self, person: Person) -> Tensor:
        """The KL divergence, summed over the code's values and averaged over windows."""
        log_spread = self._log_spread(person.embedding)
        divergence = (person.state.square() + (2 * log_spread).exp() - 1) / 2 - log_spread
        return (divergence @ person.model.state.live).mean()

    def _log_spread(self, embedding: Tensor) -> Tensor:
        return (self.log_spread + self.core(embedding)).clamp(*_LOG_SPREAD_LIMITS)
