"""Everything after the encoder, in NumPy: adapter, trait, state code and task heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from sottovoce.audio.frontend import Floats
from sottovoce.runtime import codes
from sottovoce.tasks import Task

FUSION_SPANS = (1, 3, 16)  # consecutive windows
FUSION_HEADS = 4
NORM_EPSILON = 1e-5
_WIDER_BITS = 6

Slots = list[list[int]]  # a task's places in a narrow code: for each copy, one an output


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The model's shape, as the study's settings of these names gave it. A later study starts from it."""

    backbone: str
    adapter_rank: int
    code: Literal["narrow", "shared"]
    code_values: int
    code_rank: int
    head_width: int


@dataclass(frozen=True, kw_only=True)
class HeadSettings:
    """How to run a model's tensors. A bundle stores these."""

    task_list: tuple[Task, ...]
    architecture: Architecture
    state_bits: int
    state_norm: bool
    fusion: bool
    dynamic_precision: bool
    voting: Literal["mean", "majority"]

    @property
    def tasks(self) -> tuple[str, ...]:
        """The tasks' names."""
        return tuple(task.name for task in self.task_list)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of their scores, in order."""
        return tuple(name for task in self.task_list for name in task.outputs)


@dataclass(frozen=True, eq=False)
class HeadOutputs:
    """What one model makes of consecutive windows."""

    codes: NDArray[np.int8]  # (windows, 32), always within INT4
    scores: dict[str, Floats]  # by the name of each task's output, before any calibration


class Heads:
    """One member's tensors, ready to run on encoder outputs."""

    def __init__(self, tensors: dict[str, np.ndarray], settings: HeadSettings) -> None:
        self._tensors = {  # NumPy would widen the FP16 ones again at every use
            name: values.astype(np.float32) if values.dtype == np.float16 else values
            for name, values in tensors.items()
        }
        self.stored = tensors
        self._settings = settings
        stored = tensors["state.weight"]
        levels = codes.unpack_nibbles(stored) if stored.dtype == np.uint8 else stored
        self._state_weight = levels.astype(np.float32) * tensors["state.scale"][:, None]

    def read(self, embeddings: Floats) -> HeadOutputs:
        """Score the consecutive windows of one recording."""
        state, code = self._state_and_code(embeddings)
        scores = {
            name: column
            for task in self._settings.task_list
            for name, column in zip(task.outputs, task.scores(self.logits(task.name, code)).T, strict=True)
        }
        return HeadOutputs(codes.state_levels(state, min(self._settings.state_bits, 4)), scores)

    def code(self, embeddings: Floats) -> Floats:
        """Return (windows, 32): the state code as the task heads see it."""
        return self._state_and_code(embeddings)[1]

    def _state_and_code(self, embeddings: Floats) -> tuple[Floats, Floats]:
        state = self._state(embeddings)
        if self._settings.fusion:
            state = self._fused(state)
        code = codes.quantized_state(state, self._settings.state_bits)
        if self._settings.dynamic_precision:
            unsure = self.uncertainty(embeddings) > self._tensors["precision.threshold"]
            code[unsure] = codes.quantized_state(state[unsure], _WIDER_BITS)
        return state, code

    def traits(self, embeddings: Floats) -> Floats:
        """Return each window's 64 trait values. They are a biometric, and must not leave the machine."""
        return _normed(self._linear("trait", self.adapted(embeddings)))

    def uncertainty(self, embeddings: Floats) -> Floats:
        """Return how much each window's state varies under the stored dropout masks."""
        return self._state(self._tensors["precision.masks"][:, None] * embeddings).var(axis=0).mean(axis=-1)

    def _linear(self, name: str, inputs: Floats) -> Floats:
        return inputs @ self._tensors[f"{name}.weight"].T + self._tensors[f"{name}.bias"]

    def adapted(self, embeddings: Floats) -> Floats:
        """Return the encoder's outputs after the adapter."""
        return embeddings + embeddings @ self._tensors["adapter.down"].T @ self._tensors["adapter.up"].T

    def _state(self, embeddings: Floats) -> Floats:
        state = self.adapted(embeddings) @ self._state_weight.T + self._tensors["state.bias"]
        return _normed(state) if self._settings.state_norm else state

    def _fused(self, state: Floats) -> Floats:
        scales = _trailing_means(state)
        query, key, value = (
            self._linear(f"fusion.{name}", scales).reshape(*scales.shape[:2], FUSION_HEADS, -1)
            for name in ("query", "key", "value")
        )
        scores = (query[:, :1] * key).sum(axis=-1, keepdims=True) / key.shape[-1] ** 0.5
        attention = np.exp(scores - scores.max(axis=1, keepdims=True))
        mixed = (attention * value).sum(axis=1) / attention.sum(axis=1)
        change = self._linear("fusion.out", mixed.reshape(len(state), -1))
        return scales.mean(axis=1) + change * self._tensors["state.live"]

    def logits(self, task: str, code: Floats) -> Floats:
        """Return (windows, outputs) for a task."""
        logit = self._linear(f"heads.{task}.direct", code)
        if self._settings.architecture.head_width:
            hidden = np.maximum(self._linear(f"heads.{task}.hidden", code), 0)
            logit = logit + self._linear(f"heads.{task}.out", hidden)
        return logit


def slots_by_task(places: Sequence[int], tasks: Sequence[Task]) -> dict[str, Slots]:
    """Deal out a narrow code: every task's outputs in order, then each further copy of them."""
    sizes = [len(task.outputs) for task in tasks]
    parts = np.split(np.reshape(places, (-1, sum(sizes))), np.cumsum(sizes)[:-1], axis=1)
    return {task.name: part.tolist() for task, part in zip(tasks, parts, strict=True)}


def narrow_slots(tensors: dict[str, np.ndarray], settings: HeadSettings) -> dict[str, Slots]:
    """Return the values of a stored code that each task has. In a shared code none has any to itself."""
    if settings.architecture.code == "shared" or not settings.task_list:
        return {}
    return slots_by_task(np.flatnonzero(tensors["state.live"]).tolist(), settings.task_list)


def _normed(values: Floats) -> Floats:
    count = values.shape[-1]  # sum() costs a fraction of what mean() and var() do on arrays this small
    centred = values - values.sum(axis=-1, keepdims=True) / count
    return centred / np.sqrt((centred * centred).sum(axis=-1, keepdims=True) / count + NORM_EPSILON)


def _trailing_means(values: Floats) -> Floats:
    """Return (windows, spans, values): each window averaged with those just before it."""
    sums = np.concatenate([np.zeros_like(values[:1]), np.cumsum(values, axis=0, dtype=np.float64)])
    ends = np.arange(1, len(values) + 1)[:, None]
    counts = np.minimum(ends, FUSION_SPANS)
    return ((sums[ends] - sums[ends - counts]) / counts[..., None]).astype(np.float32)
