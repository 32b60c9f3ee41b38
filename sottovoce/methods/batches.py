"""One round's data as batches, a row a person.

Torch's rounding depends on a batch's shape, and crafted weights can blow a last bit up to the whole clip
norm. So at a real site a batch has a fixed number of slots (rows), and a person's slot comes from their own
id. Adding someone then changes only what other slots hold, which ``batch_slots`` shows to be harmless.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from sottovoce.methods.learner import Learner
from sottovoce.methods.window_samples import PersonWindows
from sottovoce.privacy.randomness import generator_for
from sottovoce.privacy.step import PRESENT, Tensors
from sottovoce.runtime.heads import FUSION_SPANS
from sottovoce.study.schema import Stage

Sample = dict[str, np.ndarray]

_PEOPLE_AT_ONCE = 32
_GRADIENT_VALUES_AT_ONCE = 8_000_000


def batches(
    people: Sequence[PersonWindows], learner: Learner, stage: Stage, key: bytes, *, slots: int | None = 1
) -> Iterator[Tensors]:
    """Yield batches that fit in memory.

    Args:
        key: The round's secret. What a person draws comes from it and their id, whoever else is there.
        slots: The rows of every batch. ``None`` packs people densely, and is only for trusted weights.
    """
    if slots is None:
        samples = (drawn(person, learner, stage, key) for person in people)
        for first in samples:
            yield stacked([first, *itertools.islice(samples, batch_limit(learner, stage, first) - 1)])
        return
    queues = defaultdict(list)
    for person in people:
        queues[slot_of(person.id, key, slots)].append(person)
    for row in itertools.zip_longest(*(queues[slot] for slot in range(slots))):
        yield stacked([drawn(one, learner, stage, key) if one is not None else None for one in row])


def slot_of(person: str, key: bytes, slots: int) -> int:
    """Return a person's row in this round."""
    return int(generator_for(key + b"lane", person).integers(slots))


def slot_count(learner: Learner, stage: Stage, sample: Sample, declared_size: int) -> int:
    """Return the quickest number of slots, from public facts: more mean fewer batches but more padding."""
    wanted = 2 ** round(math.log2(1.3 * math.sqrt(max(1, declared_size * stage.sample_rate))))
    return min(wanted, batch_limit(learner, stage, sample))


def batch_limit(learner: Learner, stage: Stage, sample: Sample) -> int:
    """Return how many people fit in memory at once. Only the shape of ``sample`` counts."""
    trained = sum(weight.numel() for weight in learner.weights([stage]).values())
    cells = sample["windows"].size if stage.train.get("encoder") else 1
    fitting = learner.model.encoder.cells_at_once // cells, _GRADIENT_VALUES_AT_ONCE // trained
    return max(1, min(_PEOPLE_AT_ONCE, *fitting))


def drawn(person: PersonWindows, learner: Learner, stage: Stage, key: bytes) -> Sample:
    """Return one person's windows and random numbers for a round."""
    rng, sizes = generator_for(key, person.id), learner.noise_sizes(stage)
    noise = {f"noise/{name}": rng.standard_normal(size, np.float32) for name, size in sizes.items()}
    return person.sample(stage, max(FUSION_SPANS) if learner.model.fusion else 2, rng) | noise


def stacked(rows: Sequence[Sample | None]) -> Tensors:
    """Return a batch. An empty row is padded with zeros, and marked so that the step discards it."""
    padding = {name: np.zeros_like(values) for name, values in next(filter(None, rows)).items()}
    batch = {  # in one memory layout, since strides choose the kernel and a neighbour must not
        name: torch.from_numpy(np.stack([(row or padding)[name] for row in rows])).contiguous()
        for name in padding
    }
    return batch if all(rows) else batch | {PRESENT: torch.tensor(list(map(bool, rows)))}
