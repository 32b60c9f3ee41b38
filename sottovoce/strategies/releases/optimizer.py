"""The coordinator's optimiser. It sees only noised averages, so nothing it does costs privacy."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from sottovoce.protocol.messages import Arrays
from sottovoce.strategies.releases.base import NoisedSum
from sottovoce.study.schema import Stage

_ADAM_DECAY = 0.99


class ServerOptimizer:
    """Runs one stage with momentum, and ends on the mean of its last rounds' weights."""

    def __init__(self, weights: Arrays, stage: Stage, scales: Mapping[str, float]) -> None:
        self.weights = dict(weights)
        self._stage = stage
        self._scales = scales
        self._velocity = {name: np.zeros(weights[name].shape) for name in scales}
        self._power = {name: np.zeros(weights[name].shape) for name in scales}
        self._tail_sum = {name: np.zeros(weights[name].shape) for name in scales}
        self._round = 0

    def step(self, sums: Mapping[str, NoisedSum], proximal: Callable[[Arrays], Arrays] = dict) -> None:
        """Take one round's gradient step, for each tensor that some site sent, and then its proximal step."""
        self._round += 1
        for name, noised in sums.items():
            change = self._change(name, noised.total / noised.people, noised.noise / noised.people)
            moved = self.weights[name] - self._scales[name] * change
            self.weights[name] = np.asarray(moved, dtype=np.float32)
        self.weights = proximal(self.weights)
        if self._tail_rounds:
            for name, total in self._tail_sum.items():
                total += self.weights[name]

    def result(self) -> Arrays:
        """Return the tail average, which cancels much of the noise, or the last weights if there is none."""
        if not self._tail_rounds:
            return self.weights
        tail = {
            name: np.asarray(total / self._tail_rounds, np.float32) for name, total in self._tail_sum.items()
        }
        return self.weights | tail

    def state(self) -> dict[str, np.ndarray]:
        """Return all that a later round depends on. It holds until the next step."""
        return {
            f"{part}/{name}": value
            for part, arrays in self._parts().items()
            for name, value in arrays.items()
        }

    def restore(self, rounds_done: int, state: Mapping[str, np.ndarray]) -> None:
        """Go on from what ``state`` gave after so many rounds."""
        self._round = rounds_done
        for part, arrays in self._parts().items():
            arrays.update({name: state[f"{part}/{name}"].copy() for name in arrays})

    def _parts(self) -> dict[str, dict[str, np.ndarray]]:
        return {
            "weights": self.weights,
            "velocity": self._velocity,
            "power": self._power,
            "tail": self._tail_sum,
        }

    @property
    def _tail_rounds(self) -> int:
        return max(0, self._round - math.floor(self._stage.rounds * (1 - self._stage.tail)))

    def _change(self, name: str, gradient: np.ndarray, noise: float) -> np.ndarray:
        """Return the step for a mean gradient with noise of this deviation. Both are in clip norms."""
        stage = self._stage
        self._velocity[name] = stage.momentum * self._velocity[name] + (1 - stage.momentum) * gradient
        direction = self._velocity[name] / (1 - stage.momentum**self._round)
        if stage.optimizer == "adam":
            self._power[name] = _ADAM_DECAY * self._power[name] + (1 - _ADAM_DECAY) * gradient**2
            direction = direction / (np.sqrt(self._power[name] / (1 - _ADAM_DECAY**self._round)) + 1e-12)
            noise = float(noise > 0)  # Adam brings noise of any size to about 1
        # Noise alone would walk a weight rate x noise x sqrt(rounds) away. Capping that distance lets one
        # study suit a large federation and a small one, where large steps would undo the public weights.
        limit = stage.noise_drift / (noise * math.sqrt(stage.rounds)) if noise else math.inf
        return min(stage.learning_rate, limit) * direction
