"""Whether this machine's kernels give a person the same gradient, bit for bit, whatever else is in a batch.

It is tried on synthetic people, so neither the answer nor the time that it takes says anything of a cohort.
"""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from sottovoce.audio.cache import FeatureCache
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import find_speech
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.methods.batches import Sample, drawn, slot_count, stacked
from sottovoce.methods.closed_form import has_closed_form
from sottovoce.methods.learner import Learner
from sottovoce.methods.window_samples import speech_windows
from sottovoce.models.inputs import study_input
from sottovoce.privacy.step import PRESENT, Tensors
from sottovoce.progress import SILENT
from sottovoce.protocol.messages import Arrays
from sottovoce.study.schema import Stage, Study

Summed = Callable[[Stage, Tensors, Sequence[Tensors]], Tensor]  # weights and batches, to a clipped sum

_GAINS = (1, 100)  # the second makes the weights as a hostile coordinator might
_NUDGE = 0.05


def safe_batch_slots(study: Study, learner: Learner, declared_size: int, summed: Summed) -> list[int]:
    """Return the slots for each of the study's stages: 1 wherever more could not be shown to be safe."""
    front_end = study.front_end.frames
    slots = [1] * len(study.stages)
    batched = [index for index, stage in enumerate(study.stages) if not has_closed_form(learner, stage)]
    if not batched:
        return slots
    try:
        with TemporaryDirectory(prefix="sottovoce-") as scratch:
            cache = FeatureCache(Path(scratch) / "cache")
            cohort = read_corpus(write_small_cohort(Path(scratch) / "synthetic", people=2))
            people = [
                speech_windows(speaker, learner, study_input(study), front_end, cache)
                for speaker in find_speech(cohort.participants, front_end, cache, SILENT)[0]
            ]
            for person in people:
                person.encode(learner.model.encoder)
            for index in batched:
                stage = study.stages[index]
                first, other = (_labelled(drawn(one, learner, stage, b""), learner) for one in people)
                count = slot_count(learner, stage, first, declared_size)
                if count > 1 and _unaffected(stage, learner, summed, [first] * count, other):
                    slots[index] = count
    except Exception:  # such as a plug-in that cannot describe a synthetic person
        logging.getLogger(__name__).debug("The slots could not be tried", exc_info=True)
    return slots


def _labelled(sample: Sample, learner: Learner) -> Sample:
    """Give a synthetic person labels for every task, so that each head has a gradient."""
    return sample | {task: (sample["recording"] % 2).astype(np.float32) for task in learner.model.tasks}


def _unaffected(stage: Stage, learner: Learner, summed: Summed, rows: list[Sample], other: Sample) -> bool:
    """Say whether the sum over some slots stays the same, bit for bit, whatever the other slots hold.

    It keeps every second slot and then the rest, while the others hold padding, another person or NaN.
    """
    not_finite = {
        name: values * np.float32("nan") if values.dtype.kind == "f" else values
        for name, values in other.items()
    }
    rng = np.random.default_rng(0)
    for gain in _GAINS:
        weights = _nudged(learner.arrays([stage]), gain, rng)
        for parity in (0, 1):
            kept = torch.arange(len(rows)) % 2 == parity
            totals = []
            for neighbour in (None, other, not_finite):
                filled = [row if is_kept else neighbour for row, is_kept in zip(rows, kept, strict=True)]
                totals.append(summed(stage, weights, [stacked(filled) | {PRESENT: kept}]))
            if not all(torch.equal(totals[0], total) for total in totals[1:]):
                return False
    return True


def _nudged(start: Arrays, gain: float, rng: np.random.Generator) -> Tensors:
    """Return the weights with a little noise, and with each matrix multiplied by ``gain``."""
    weights = {}
    for name, weight in start.items():
        nudged = weight + rng.normal(0, _NUDGE, weight.shape)
        weights[name] = torch.tensor(nudged * gain if weight.ndim > 1 else nudged, dtype=torch.float32)
    return weights
