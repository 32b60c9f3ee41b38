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
_PEOPLE_AT_ONCE_WITHOUT_WINDOWS = 128  # a batch of embeddings costs mostly the calls that it makes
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
            others = itertools.islice(samples, batch_limit(learner, stage, first) - 1)
            yield stacked([first, *others])
        return
    queues = defaultdict(list)
    for person in people:
        queues[slot_of(person.id, key, slots)].append(person)
    for batch in itertools.zip_longest(*(queues[slot] for slot in range(slots))):
        yield stacked([None if person is None else drawn(person, learner, stage, key) for person in batch])


def slot_of(person: str, key: bytes, slots: int) -> int:
    """Return a person's row in this round."""
    return int(generator_for(key + b"lane", person).integers(slots))


def slot_count(learner: Learner, stage: Stage, sample: Sample, declared_size: int) -> int:
    """Return the quickest number of slots, from public facts: more mean fewer batches but more padding."""
    expected_people = max(1, declared_size * stage.sample_rate)
    wanted = 2 ** round(math.log2(1.3 * math.sqrt(expected_people)))
    return min(wanted, batch_limit(learner, stage, sample))


def batch_limit(learner: Learner, stage: Stage, sample: Sample) -> int:
    """Return how many people fit in memory at once. Only the shape of ``sample`` counts."""
    trained = sum(weight.numel() for weight in learner.weights([stage]).values())
    cells = sample["windows"].size if stage.train.get("encoder") else 1
    by_activations = learner.model.encoder.cells_at_once // cells
    by_gradients = _GRADIENT_VALUES_AT_ONCE // trained
    most = _PEOPLE_AT_ONCE if sample["windows"].size else _PEOPLE_AT_ONCE_WITHOUT_WINDOWS
    return max(1, min(most, by_activations, by_gradients))


def drawn(person: PersonWindows, learner: Learner, stage: Stage, key: bytes) -> Sample:
    """Return one person's windows and random numbers for a round."""
    rng = generator_for(key, person.id)
    sizes = learner.noise_sizes(stage)
    noise = {f"noise/{name}": rng.standard_normal(size, np.float32) for name, size in sizes.items()}
    run_length = max(FUSION_SPANS) if learner.model.fusion else 2
    return person.sample(stage, run_length, rng, learner.segments(stage)) | noise


def stacked(rows: Sequence[Sample | None]) -> Tensors:
    """Return a batch. An empty row is padded with zeros, and marked so that the step discards it."""
    example = next(row for row in rows if row)
    padding = {name: np.zeros_like(values) for name, values in example.items()}
    batch = {}
    for name in padding:
        values = np.stack([(row or padding)[name] for row in rows])
        # Strides choose the kernel, so a neighbour's memory layout must not change the batch's.
        batch[name] = torch.from_numpy(values).contiguous()
    if not all(rows):
        batch[PRESENT] = torch.tensor([bool(row) for row in rows])
    return batch
