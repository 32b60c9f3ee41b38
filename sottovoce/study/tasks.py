"""A study's ``tasks`` and ``attributes``, as they are written."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, fields, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from sottovoce.study.errors import SettingError
from sottovoce.study.section import Number, Section, Weight
from sottovoce.tasks import BUILT_IN, KINDS, Attribute, Task, class_key

# Other columns of a manifest or of the scores, and other rows of a batch.
_TAKEN = frozenset(
    "path participant site session start end channel transcript speech_seconds unlike_training code shared "  # noqa: SIM905
    "windows steps embedding recording visit follows".split()
)


def _as_written(names: object) -> object:
    """Turn flags back into yes and no, since another YAML reader may have converted them."""
    if not isinstance(names, list | tuple):
        return names
    return [("no", "yes")[name] if isinstance(name, bool) else name for name in names]


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    keys = {class_key(name) for name in names}
    if len(keys) < len(names) or not all(name.isprintable() for name in names):
        raise ValueError("must all differ, even in lower case, and be plain text")
    return names


Text = Annotated[str, Field(min_length=1, max_length=100)]
ClassNames = Annotated[
    tuple[Text, ...],
    BeforeValidator(_as_written),
    Field(min_length=2, max_length=32),
    AfterValidator(_distinct),
]


class TaskSettings(Section):
    """One task. Agitation and depression need no ``kind``."""

    kind: str | None = None
    """``binary``, ``score`` or ``classes``."""
    column: Text | None = None
    """Where tables hold the label; by default, under the task's name."""
    per: Literal["recording", "person"] | None = None
    """What is measured and calibrated: each recording, or a person's mean for as long as their label holds.
    The default is ``person`` for a binary task, else ``recording``."""
    range: tuple[Number, Number] | None = None
    """A score's lowest and highest label."""
    cutoff: Number | None = None
    """Scores from here up count as positive; by default, from the middle of the range."""
    classes: ClassNames | None = None
    """The classes, which labels match in any letter case."""
    weight: Weight = 1.0
    """Multiplies the task's loss."""
    class_weights: tuple[Weight, ...] | None = None
    """One for each class in order; for other kinds, the negative and then the positive."""
    target: str = "balanced"
    """A binary task's operating point: ``balanced``, ``sensitivity 0.8`` or ``specificity 0.9``."""

    @field_validator("kind", "target")
    @classmethod
    def _lower_case(cls, text: str | None) -> str | None:
        return text and " ".join(text.lower().split())

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not re.fullmatch(r"balanced|(sensitivity|specificity) 0?\.\d*[1-9]\d*", self.target):
            raise ValueError("needs a target such as sensitivity 0.8, specificity 0.9 or balanced")
        if self.range and not self.range[0] < self.range[1]:
            raise ValueError("needs a range from low to high")
        return self

    def task(self, name: str) -> Task:
        """Return the task that these settings declare, or raise ``SettingError``."""
        _check_name("tasks", name)
        given = self.model_dump(include={"column", "per", "range", "cutoff", "classes"}, exclude_none=True)
        built_in = BUILT_IN.get(name)
        kind = KINDS.get(self.kind or (built_in.kind if built_in else ""))
        if kind is None:
            raise _task_error(name, "kind", f"needs a kind: {', '.join(KINDS)}")
        allowed = {field.name for field in fields(kind)}
        for key in given:
            if key not in allowed:
                raise _task_error(name, key, f"is of kind {kind.kind}, which has no {key}. Remove it")
        task = _built_in_task(built_in, kind, given) if built_in else _own_task(name, kind, given)
        self._check_against(task)
        return task

    def _check_against(self, task: Task) -> None:
        lowest, highest = task.bounds
        if self.cutoff is not None and not lowest < self.cutoff <= highest:
            raise _task_error(task.name, "cutoff", "needs a cutoff within its range")
        classes = max(2, len(task.outputs))
        if self.class_weights and len(self.class_weights) != classes:
            message = f"needs {classes} class_weights, in the classes' order"
            raise _task_error(task.name, "class_weights", message)
        if self.target != "balanced" and len(task.outputs) > 1:
            message = "calls its most probable class, so it has no target. Use class_weights"
            raise _task_error(task.name, "target", message)


def _built_in_task(task: Task, kind: type[Task], given: dict[str, Any]) -> Task:
    """Return agitation or depression. A study cannot change their kinds or ranges."""
    if kind is not type(task) or given.get("range", task.bounds) != task.bounds:
        message = f"is always {task.described()}. Choose another name, with column: {task.name}"
        raise _task_error(task.name, "kind", message)
    return replace(task, **given)


def _own_task(name: str, kind: type[Task], given: dict[str, Any]) -> Task:
    values: dict[str, Any] = {"name": name, "column": name} | given
    for field in fields(kind):
        if field.default is MISSING and field.name not in values:
            raise _task_error(name, field.name, f"needs its {field.name}, as a list")
    return kind(**values)


def _task_error(name: str, key: str, message: str) -> SettingError:
    return SettingError(("tasks", name, key), f"the task {name} {message}.")


class AttributeSettings(Section):
    """One attribute."""

    column: Text | None = None
    """Where tables hold it; by default, under the attribute's name."""
    classes: Annotated[ClassNames, Field(max_length=12)]
    """The attribute's classes."""


def attributes_of(settings: Mapping[str, AttributeSettings]) -> tuple[Attribute, ...]:
    """Return the attributes, or raise ``SettingError``."""
    for name in settings:
        _check_name("attributes", name)
        if name in ("sex", "age", "speaker", "membership"):
            raise SettingError(("attributes", name), f"{name} is always hidden and attacked. Remove it.")
    return tuple(
        Attribute(name=name, column=one.column or name, classes=one.classes) for name, one in settings.items()
    )


def _check_name(section: str, name: str) -> None:
    if name in _TAKEN or not re.fullmatch("[a-z][a-z0-9_]{0,39}", name):
        raise SettingError(
            (section, name),
            f"{name[:60]} cannot be a name here. Choose another of up to 40 letters, digits and underscores, "
            "and give the table's heading as its column.",
        )
