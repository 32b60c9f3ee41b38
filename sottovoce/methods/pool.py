"""One person's windows, and the sample of them that a round trains on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from sottovoce.audio.frontend import Floats
from sottovoce.methods.learner import Learner, detail_count
from sottovoce.methods.spill import Spill, Spilled
from sottovoce.models.backbones.base import Backbone
from sottovoce.privacy.randomness import generator_for
from sottovoce.privacy.step import Tensors
from sottovoce.runtime.heads import FUSION_SPANS
from sottovoce.study.schema import Stage

Rows = NDArray[np.int64]

_DETAILED = 8  # windows a person whose input and unpooled steps are kept
_ENCODED_AT_ONCE = 128
_PEOPLE_AT_ONCE = 32
_GRADIENT_VALUES_AT_ONCE = 8_000_000


@dataclass(kw_only=True)
class Pool:
    """The windows of one participant, in order. Nothing in it depends on anybody else."""

    id: str
    read: Callable[[Rows], Floats]  # the model's input for these windows
    recording: Rows  # for each window
    follows: NDArray[np.bool_]  # for each window
    rows: dict[str, np.ndarray]  # for each recording: visit, labels and the objectives' facts
    _encoded: dict[str, np.ndarray | Spilled] = field(default_factory=dict)

    @torch.no_grad()
    def encode(self, encoder: Backbone, spill: Spill | None = None, device: str = "cpu") -> None:
        """Run a frozen encoder once, so that rounds need not."""
        count, detailed = len(self.recording), _detailed(len(self.recording))
        parts: dict[str, list[np.ndarray]] = {"embedding": [], "windows": [], "steps": []}
        for rows in np.array_split(np.arange(count), -(-count // _ENCODED_AT_ONCE)):
            windows, kept = self.read(rows), np.isin(rows, detailed)
            steps, embedding = encoder(torch.from_numpy(windows).to(device))
            parts["embedding"].append(embedding.cpu().numpy())
            parts["windows"].append(windows[kept])
            parts["steps"].append(steps.cpu().numpy()[kept])
        joined = {name: np.concatenate(arrays) for name, arrays in parts.items()}
        self._encoded = {name: spill.keep(array) if spill else array for name, array in joined.items()}

    def sample(self, stage: Stage, run: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draw a few single windows, then runs of consecutive ones. Everyone gives the same number."""
        count, detailed = len(self.recording), _detailed(len(self.recording))
        singles = np.resize(rng.permutation(len(detailed)), detail_count(stage))
        rest = stage.windows_per_person - len(singles)
        firsts = np.resize(rng.permutation(np.arange(0, count, run)), -(-rest // run)) + rng.integers(run)
        picked = np.concatenate(
            [detailed[singles], (firsts[:, None] + np.arange(run)).ravel()[:rest] % count]
        )
        recording = self.recording[picked]
        data = {name: values[recording] for name, values in self.rows.items()} | {"recording": recording}
        data["follows"] = self.follows[picked] & (np.diff(picked, prepend=count) == 1)
        if stage.train.get("encoder"):
            return data | {"windows": self.read(picked)}
        detail = {name: self._encoded[name][singles] for name in ("windows", "steps")}
        return data | detail | {"embedding": self._encoded["embedding"][picked]}


@cache
def _detailed(count: int) -> Rows:
    return np.linspace(0, count - 1, min(count, _DETAILED)).round().astype(np.int64)


def batches(
    pools: Sequence[Pool], learner: Learner, stage: Stage, key: bytes, *, apart: bool = False
) -> Iterator[Tensors]:
    """Yield one round's data, a row a person, in batches that fit in memory.

    What a person draws comes from ``key`` and their own id, so it does not depend on who else is there.
    Torch's rounding does depend on a batch's size, and crafted weights can blow a last bit up to the whole
    clip norm. So a site that takes its weights from others keeps people ``apart``, one to a batch.
    """
    run = max(FUSION_SPANS) if learner.model.fusion else 2
    sizes = learner.noise_sizes(stage)
    trained = sum(weight.numel() for weight in learner.weights([stage]).values())
    people: list[dict[str, np.ndarray]] = []
    for pool in pools:
        rng = generator_for(key, pool.id)
        noise = {f"noise/{name}": rng.standard_normal(size, np.float32) for name, size in sizes.items()}
        people.append(pool.sample(stage, run, rng) | noise)
        cells = people[0]["windows"].size if stage.train.get("encoder") else 1
        fitting = learner.model.encoder.cells_at_once // cells, _GRADIENT_VALUES_AT_ONCE // trained
        if apart or len(people) >= min(_PEOPLE_AT_ONCE, *fitting):
            yield _stacked(people)
            people = []
    if people:
        yield _stacked(people)


def _stacked(people: list[dict[str, np.ndarray]]) -> Tensors:
    return {name: torch.from_numpy(np.stack([person[name] for person in people])) for name in people[0]}
