"""A study's ``tasks`` and ``attributes``, as they are written."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, fields, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from sottovoce.study.faults import SettingError
from sottovoce.study.section import Number, Section, Weight
from sottovoce.tasks import BUILT_IN, KINDS, Attribute, Task, class_key

# Other columns of a manifest or of the scores, and other rows of a batch.
_TAKEN = frozenset(
    "path participant site session start end channel transcript speech_seconds code shared "  # noqa: SIM905
    "windows steps embedding recording visit follows".split()
)


def _as_written(names: object) -> object:
    """Another YAML reader may have taken yes and no for flags."""
    if not isinstance(names, list | tuple):
        return names
    return [("no", "yes")[name] if isinstance(name, bool) else name for name in names]


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len({class_key(name) for name in names}) < len(names) or not all(map(str.isprintable, names)):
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
        """Return the task, or raise ``SettingError``."""

        def fault(key: str, text: str) -> SettingError:
            return SettingError(("tasks", name, key), f"the task {name} {text}.")

        _check_name("tasks", name)
        usual = BUILT_IN.get(name)
        if (kind := KINDS.get(self.kind or (usual.kind if usual else ""))) is None:
            raise fault("kind", f"needs a kind: {', '.join(KINDS)}")
        given: dict[str, Any] = self.model_dump(
            include={"column", "per", "range", "cutoff", "classes"}, exclude_none=True
        )
        for key in given.keys() - {field.name for field in fields(kind)}:
            raise fault(key, f"is of kind {kind.kind}, which has no {key}. Remove it")
        if usual and (kind is not type(usual) or given.get("range", usual.bounds) != usual.bounds):
            raise fault("kind", f"is always {usual.described()}. Choose another name, with column: {name}")
        for field in () if usual else fields(kind):
            if field.default is MISSING and field.name not in ("name", "column", *given):
                raise fault(field.name, f"needs its {field.name}, as a list")
        task = (
            replace(usual, **given) if usual else kind(name=name, column=given.pop("column", name), **given)
        )
        if self.cutoff is not None and not task.bounds[0] < self.cutoff <= task.bounds[1]:
            raise fault("cutoff", "needs a cutoff within its range")
        if self.class_weights and len(self.class_weights) != max(2, len(task.outputs)):
            raise fault(
                "class_weights", f"needs {max(2, len(task.outputs))} class_weights, in the classes' order"
            )
        if self.target != "balanced" and len(task.outputs) > 1:
            raise fault("target", "calls its most probable class, so it has no target. Use class_weights")
        return task


class AttributeSettings(Section):
    """One attribute."""

    column: Text | None = None
    """Where tables hold it; by default, under the attribute's name."""
    classes: Annotated[ClassNames, Field(max_length=12)]
    """Its classes."""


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
