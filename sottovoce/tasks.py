"""What a model is asked to predict, and what it is asked to hide.

Kinds, ranges and classes are declared in a study, and never read off private data. A label is a float: 0 or
1, a score on its range, or the index of a class.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.floating]

_NEAREST = 1e-6  # to 0 or 1, so that every logit is finite


def sigmoid(logits: Any) -> Any:
    """Return the logistic function, with no overflow."""
    return (1 + np.tanh(logits / 2)) / 2


def logit(shares: Any) -> Any:
    """Undo ``sigmoid``."""
    shares = np.clip(np.asarray(shares, np.float64), _NEAREST, 1 - _NEAREST)
    return np.log(shares / (1 - shares))


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Platt scaling of a task's scores, and its operating point. All three come from a charged release."""

    slope: float = 1.0
    offset: float = 0.0
    threshold: float = 0.5  # as a share of the range; a calibrated score above it is a positive call


@dataclass(frozen=True, kw_only=True)
class Task:
    """A label to predict. Each kind is a subclass, listed in ``KINDS``; this base has one sigmoid output.

    Args:
        name: What its output is called.
        column: Where tables hold its label.
        per: What is judged: a recording, or a person's mean for as long as their label holds.
        calibration: ``None`` until a study has calibrated it.
    """

    kind: ClassVar[str]
    name: str
    column: str
    per: Literal["recording", "person"] = "recording"
    calibration: Calibration | None = None

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of its scores, as ``sottovoce score`` heads them."""
        return (self.name,)

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest score."""
        return 0.0, 1.0

    @property
    def threshold(self) -> float:
        """The score above which a case is called positive."""
        return float(self.from_share((self.calibration or Calibration()).threshold))

    @property
    def has_threshold(self) -> bool:
        """Whether ``threshold`` rests on a calibration or on a declared cutoff."""
        return self.calibration is not None

    def decision(self, scores: Mapping[str, float]) -> bool | str | None:
        """Return the call for one recording, given its scores by output. It needs a threshold."""
        return scores[self.name] > self.threshold if self.has_threshold else None

    def described(self) -> str:
        """Say what its scores are, for a model card or an approval."""
        raise NotImplementedError

    def is_positive(self, labels: Numbers) -> NDArray[np.bool_]:
        """Say which labels count as positive, for AUC, sensitivity and specificity."""
        return labels > 0

    def share(self, values: Any) -> Any:
        """Bring labels or scores to 0 to 1."""
        low, high = self.bounds
        return (values - low) / (high - low)

    def from_share(self, shares: Any) -> Any:
        """Undo ``share``."""
        low, high = self.bounds
        return low + (high - low) * shares

    def scores(self, logits: Numbers) -> Numbers:
        """Turn logits into scores. Both are (..., outputs)."""
        return self.from_share(sigmoid(logits))

    def calibrated(self, scores: Numbers) -> Numbers:
        """Apply any calibration to (..., outputs) scores. Their order stays."""
        if (fitted := self.calibration) is None:
            return scores
        return self.scores(fitted.slope * logit(self.share(scores)) + fitted.offset)

    def majority(self, scores: Numbers) -> Numbers:
        """Join (votes, ..., outputs) scores by majority: the share that say yes."""
        return (scores > 0.5).mean(axis=0)


@dataclass(frozen=True, kw_only=True)
class Binary(Task):
    """Yes or no. Its score is a probability."""

    kind = "binary"
    per: Literal["recording", "person"] = "person"

    def described(self) -> str:
        """A probability."""
        return "a probability"


@dataclass(frozen=True, kw_only=True)
class Score(Task):
    """A number on a range. Labels from ``cutoff`` up count as positive; by default that is its middle."""

    kind = "score"
    range: tuple[float, float]
    cutoff: float | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        """Its declared range."""
        return self.range

    @property
    def threshold(self) -> float:
        """The stored operating point, or else the cutoff."""
        return super().threshold if self.calibration else self.positive_from

    @property
    def has_threshold(self) -> bool:
        """It always has, since the cutoff serves as one."""
        return True

    @property
    def positive_from(self) -> float:
        """The lowest label that counts as positive."""
        return sum(self.range) / 2 if self.cutoff is None else self.cutoff

    def described(self) -> str:
        """Its range."""
        return "{:g} to {:g}".format(*self.range)

    def is_positive(self, labels: Numbers) -> NDArray[np.bool_]:
        """Those from the cutoff up."""
        return labels >= self.positive_from

    def majority(self, scores: Numbers) -> Numbers:
        """A degree's majority is its median."""
        return np.median(scores, axis=0)


@dataclass(frozen=True, kw_only=True)
class Classes(Task):
    """One of several classes. Its scores are a probability each, and the highest is the call."""

    kind = "classes"
    classes: tuple[str, ...]

    @property
    def outputs(self) -> tuple[str, ...]:
        """One a class."""
        return tuple(f"{self.name}.{name}" for name in self.classes)

    @property
    def has_threshold(self) -> bool:
        """It has none, since the likeliest class is the call."""
        return False

    def decision(self, scores: Mapping[str, float]) -> str:
        """Return the likeliest class."""
        return self.classes[int(np.argmax([scores[output] for output in self.outputs]))]

    def described(self) -> str:
        """Its classes."""
        return f"a probability for each of {', '.join(self.classes)}"

    def parse(self, text: str) -> float:
        """Return a cell's class, in any letter case, or raise ``ValueError``."""
        return float(class_index(self.classes, text))

    def scores(self, logits: Numbers) -> Numbers:
        """Softmax."""
        powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return powers / powers.sum(axis=-1, keepdims=True)

    def calibrated(self, scores: Numbers) -> Numbers:
        """Temperature scaling."""
        if self.calibration is None:
            return scores
        return self.scores(self.calibration.slope * np.log(np.maximum(scores, _NEAREST)))

    def majority(self, scores: Numbers) -> Numbers:
        """The share of votes for each class."""
        return (scores.argmax(axis=-1)[..., None] == np.arange(len(self.classes))).mean(axis=0)


KINDS: dict[str, type[Task]] = {kind.kind: kind for kind in (Binary, Score, Classes)}

AGITATION = Score(name="agitation", column="agitation", range=(0.0, 4.0))
DEPRESSION = Binary(name="depression", column="depression")
BUILT_IN: dict[str, Task] = {
    task.name: task for task in (AGITATION, DEPRESSION)
}  # of a study that names none
TASKS = tuple(BUILT_IN)


@dataclass(frozen=True, kw_only=True)
class Attribute:
    """Something about a person that the state code should hide, beside sex and age."""

    name: str
    column: str
    classes: tuple[str, ...]

    def parse(self, text: str) -> int:
        """Return a cell's class, as ``Classes.parse`` does."""
        return class_index(self.classes, text)


@dataclass(frozen=True, kw_only=True)
class Grouping(Task):
    """A column by which a simulation's results are reported. It is read as a label is, and nothing learns it.

    Its values are not declared. It collects them in ``values`` as they are read, so no real site reads one.
    """

    kind = "grouping"
    values: list[str] = field(default_factory=list, compare=False)
    _indices: dict[str, int] = field(default_factory=dict, compare=False)

    @classmethod
    def of_column(cls, column: str) -> "Grouping":
        """Return the grouping by a column. Its name has a space, so that no task can have it."""
        return cls(name=f"by {column}", column=column)

    def parse(self, text: str) -> float:
        """Return the index of a cell's value, in any letter case."""
        index = self._indices.setdefault(class_key(text), len(self.values))
        if index == len(self.values):
            self.values.append(text)
        return float(index)


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """What to read from a corpus.

    Args:
        labels: A second table, joined on participant and, if it has one, session.
        recorded_tasks: Which recorded tasks to use, such as ``rainbowpassage``. ``None`` is the usual choice.
    """

    tasks: tuple[Task, ...] = tuple(BUILT_IN.values())
    attributes: tuple[Attribute, ...] = ()
    labels: Path | None = None
    recorded_tasks: tuple[str, ...] | None = None
    groupings: tuple[Grouping, ...] = ()

    @property
    def per_recording(self) -> tuple[Task, ...]:
        """All that is read as a recording's label."""
        return (*self.tasks, *self.groupings)


def class_index(classes: Sequence[str], text: str) -> int:
    """Return which class a cell names. A spreadsheet's 1.0 is the class 1."""
    known = [class_key(name) for name in classes]
    if (key := class_key(text)) in known:
        return known.index(key)
    nearest = get_close_matches(key, known, n=1)
    cure = (
        f"Did you mean {classes[known.index(nearest[0])]}?" if nearest else f"They are {', '.join(classes)}."
    )
    raise ValueError(f"is {text[:60]}, which is not one of the study's classes. {cure}")


def class_key(name: str) -> str:
    """Return the form in which two spellings of one class are equal."""
    return " ".join(name.casefold().split()).removesuffix(".0")


def task_facts(task: Task) -> dict[str, Any]:
    """Return a task as JSON data."""
    return {"kind": task.kind, **asdict(task)}


def task_from(facts: Mapping[str, Any]) -> Task:
    """Undo ``task_facts``."""
    fields: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in facts.items()}
    fitted = fields.pop("calibration", None)
    return KINDS[fields.pop("kind")](**fields, calibration=fitted and Calibration(**fitted))
