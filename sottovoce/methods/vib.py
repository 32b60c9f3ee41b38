"""InfoShield's variational information bottleneck."""

import numpy as np
import torch
from torch import Tensor, nn

from sottovoce.methods.objective import Objective, Person, Setup
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.voice import VoiceModel
from sottovoce.protocol.messages import Arrays
from sottovoce.runtime.codes import STATE_VALUES
from sottovoce.study.objectives import VibSettings

_FIRST_LOG_SPREAD = -1.5
_LOG_SPREAD_LIMITS = (-6.0, 2.0)
_SHARED_WEIGHT = "model.state.rows.shared.weight"


class Vib(Objective):
    """In training the state is a Gaussian sample, and pays for its distance from a standard normal.

    A value that the tasks do not need then shrinks under one quantization step. A device uses the mean.
    """

    name = "vib"
    uses_encoder = False
    uses_steps = False
    settings_type = VibSettings

    def __init__(self, settings: VibSettings, setup: Setup) -> None:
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

    def proximal_step(self, model: VoiceModel, weights: Arrays, weight: float) -> Arrays:
        """Shrink the part of a shared code that no task head reads.

        Nothing opposes the KL term in the null space of the linear heads, so its optimum there is zero
        whatever the data are. The sites' gradients cannot get there under DP, because each round's noise
        writes a new random projection of the voice into that space. The bias is left, as it says nothing
        about a speaker.
        """
        if not self.settings.shrinkage or _SHARED_WEIGHT not in weights:
            return {}
        heads = _head_matrix(model, weights)
        rows = weights[_SHARED_WEIGHT].astype(np.float64)
        read = np.linalg.pinv(heads) @ heads @ rows
        shrunk = read + (rows - read) / (1 + self.settings.shrinkage * weight)
        return {_SHARED_WEIGHT: shrunk.astype(np.float32)}

    def preparation(self) -> None:
        """Return nothing, since it needs no fact about a person."""

    def _log_spread(self, embedding: Tensor) -> Tensor:
        return (self.log_spread + self.core(embedding)).clamp(*_LOG_SPREAD_LIMITS)


def _head_matrix(model: VoiceModel, weights: Arrays) -> np.ndarray:
    """Return (outputs, rank): how every task's logits depend on the rows of the state layer."""
    matrices = []
    for task in model.tasks:
        name = f"heads.{task}.direct.weight"
        matrices.append(weights.get(f"model.{name}", model.get_parameter(name).numpy()))
    heads = np.concatenate(matrices, dtype=np.float64)
    return heads if model.state.mix is None else heads @ model.state.mix.numpy()
