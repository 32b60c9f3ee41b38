"""InfoShield's attacker: a Transformer of three layers, eight heads and width 80 over a run of windows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from sottovoce.evaluation.leakage.views import OBSERVATIONS, View, bags_to_learn_from, first_rows
from sottovoce.evaluation.metadata import Metadata, Rows
from sottovoce.evaluation.metrics import Numbers

_LAYERS, _HEADS, _WIDTH = 3, 8, 80
_WINDOWS = {"window": 1, "clip": 4, "long": 32}  # in one sequence
_WINDOWS_A_STEP = 256
_MOST_STEPS, _FEWEST_STEPS, _RECORDINGS_A_STEP = 120, 15, 4
_PEAK_RATE = 2e-3
_LONG_SEQUENCES = 8  # an observation too long for one sequence is judged on this many samples of it


class TransformerAttacker:
    """One network learns from all three lengths of observation, with every class drawn equally often."""

    def __init__(self, view: View, metadata: Metadata, known: Rows, truth: Rows) -> None:
        self._view, self._rng = view, np.random.default_rng(0)
        seen = np.concatenate([view.windows[row] for row in known])
        self._centre, self._scale = seen.mean(axis=0), seen.std(axis=0) + 1e-6
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self._network = _Network(view.width, int(truth.max()) + 1)
        steps = int(np.clip(len(known) // _RECORDINGS_A_STEP, _FEWEST_STEPS, _MOST_STEPS))
        self._train({name: bags_to_learn_from(metadata, known, name) for name in OBSERVATIONS}, truth, steps)

    @torch.no_grad()
    def guess(self, observation: str, bags: Sequence[Rows]) -> Numbers:
        """Return each class's probability for each bag."""
        most_windows = max(sum(len(self._view.windows[row]) for row in bag) for bag in bags)
        is_sampled = observation == "long" and most_windows > _WINDOWS["long"]
        tries = _LONG_SEQUENCES if is_sampled else 1
        batch = _WINDOWS_A_STEP
        logits = [
            torch.cat(
                [
                    self._network(self._sequences(observation, bags[at : at + batch]))
                    for at in range(0, len(bags), batch)
                ]
            )
            for _ in range(tries)
        ]
        return torch.stack(logits).mean(dim=0).softmax(dim=1).double().numpy()

    @torch.enable_grad()
    def _train(self, bags: dict[str, list[Rows]], truth: Rows, steps: int) -> None:
        labels = {name: truth[first_rows(of_length)] for name, of_length in bags.items()}
        optimizer = _OneCycleAdamW(list(self._network.parameters()), steps)
        for step in range(steps):
            name = OBSERVATIONS[step % len(OBSERVATIONS)]
            odds = 1 / np.bincount(labels[name])[labels[name]]
            drawn = self._rng.choice(len(odds), _WINDOWS_A_STEP // _WINDOWS[name], p=odds / odds.sum())
            logits = self._network(self._sequences(name, [bags[name][index] for index in drawn]))
            optimizer.step(nn.functional.cross_entropy(logits, torch.from_numpy(labels[name][drawn])), step)

    def _sequences(self, observation: str, bags: Sequence[Rows]) -> Tensor:
        """Sample each bag's windows, repeating them where there are too few."""
        sequences, places = [], np.arange(_WINDOWS[observation])
        for bag in bags:
            windows = np.concatenate([self._view.windows[row] for row in bag])
            sequences.append(windows[self._rng.permutation(len(windows)).take(places, mode="wrap")])
        return torch.from_numpy((np.array(sequences) - self._centre) / self._scale)


class _OneCycleAdamW:
    """Torch's ``AdamW`` under its ``OneCycleLR``. Those classes import its compiler, which takes seconds."""

    def __init__(self, weights: list[Tensor], steps: int) -> None:
        self._weights = weights
        self._steps = steps
        self._means = [torch.zeros_like(weight) for weight in weights]
        self._powers = [torch.zeros_like(weight) for weight in weights]
        self._counts = [torch.zeros(()) for _ in weights]

    def step(self, loss: Tensor, number: int) -> None:
        gradients = list(torch.autograd.grad(loss, self._weights))
        peak = 0.3 * self._steps - 1
        from_peak = np.interp(number, [0, peak, self._steps - 1], [1, 0, 1])
        height = float(1 + np.cos(np.pi * from_peak)) / 2
        lowest = _PEAK_RATE / 25 if number <= peak else 0
        with torch.no_grad():
            adamw(
                *(self._weights, gradients, self._means, self._powers, [], self._counts),
                lr=lowest + (_PEAK_RATE - lowest) * height,
                beta1=0.95 - 0.1 * height,
                beta2=0.999,
                weight_decay=0.01,
                eps=1e-8,
                foreach=True,
                amsgrad=False,
                maximize=False,
            )


class _Network(nn.Module):
    def __init__(self, values: int, classes: int) -> None:
        super().__init__()
        layers = [
            nn.TransformerEncoderLayer(_WIDTH, _HEADS, 2 * _WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(_LAYERS)
        ]
        self.body = nn.Sequential(nn.Linear(values, _WIDTH), *layers)
        self.head = nn.Linear(_WIDTH, classes)

    def forward(self, sequences: Tensor) -> Tensor:
        return self.head(self.body(sequences).mean(dim=1))
