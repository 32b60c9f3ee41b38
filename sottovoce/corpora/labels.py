"""Labels, attributes and demographics, from the cells that hold them."""

import re
import unicodedata
from collections.abc import Sequence
from typing import TypeVar

from sottovoce.corpora.cohort import Recording, Sex, Skipped
from sottovoce.corpora.faults import isolated
from sottovoce.corpora.faults import misfits_as_blanks as misfits_as_blanks
from sottovoce.corpora.tables import Row, row_of
from sottovoce.corpora.text import counted as counted
from sottovoce.corpora.text import printable
from sottovoce.tasks import BUILT_IN, DEPRESSION, Attribute, Binary, Classes, DataSpec, Score, Task

T = TypeVar("T")

PHQ8_HIGHEST = 24
DECLINED = "prefer not to answer"
_PHQ8_CUT_OFF = 10
_TOP_CODED = re.compile(r"(\d{2,3}) ?(\+|(and|or) (above|over|older))")
_SEXES: dict[str, Sex] = {
    **dict.fromkeys(("f", "female", "woman"), "female"),
    **dict.fromkeys(("m", "male", "man"), "male"),
}


def targets_of(spec: DataSpec) -> list[Task | Attribute]:
    """Return everything that a study reads from a column."""
    return [*spec.tasks, *spec.attributes]


def is_built_in(target: Task | Attribute) -> bool:
    """Say whether it is agitation or depression as every study has them, unless it declares others."""
    usual = BUILT_IN.get(target.name)
    return usual is not None and type(target) is type(usual) and target.column == usual.column


def is_depression(target: Task | Attribute) -> bool:
    """Say whether it is the label that a PHQ-8 total can stand in for."""
    return isinstance(target, Binary) and target.column == DEPRESSION.column


def columns_of(target: Task | Attribute) -> tuple[str, ...]:
    """Return the columns from which a task or an attribute is read."""
    return (target.column, "phq8") if is_depression(target) else (target.column,)


def value_of(row: Row, target: Task | Attribute) -> float | None:
    """Return 0 or 1, a score on the task's range, or the index of a class; ``None`` for a blank."""
    with isolated():
        return _value_of(row, target)
    return None


def _value_of(row: Row, target: Task | Attribute) -> float | None:
    column, answer = target.column, row.answer(target.column)
    if isinstance(target, Binary):
        from_score = depressed(row.number("phq8", 0, PHQ8_HIGHEST)) if is_depression(target) else None
        return from_score if answer in (None, DECLINED) else row.yes_no(column)
    if isinstance(target, Score):
        if top_coded := _TOP_CODED.fullmatch(answer or ""):
            row = row_of(row.place, {column: top_coded[1]})
        return None if answer == DECLINED else row.number(column, *target.range)
    assert isinstance(target, Classes | Attribute)
    if (text := row.text(column)) is None:
        return None
    for form in ("NFD", "NFC"):  # a study, like a table, may have been typed on a Mac
        try:
            return target.parse(unicodedata.normalize(form, text))
        except ValueError as error:
            fault = error
    if answer in (None, DECLINED):  # only now, so that "none" can be a class
        return None
    raise row.error(printable(f"{column} {fault}", 500))


def labelled(recording: Recording, spec: DataSpec, **known: str | float | None) -> Recording:
    """Give a recording the study's labels, from what its layout knows under these column names."""
    row = row_of(recording.name, known)
    return recording.with_labels({task.name: value_of(row, task) for task in spec.tasks})


def depressed(phq8: float | None) -> int | None:
    """Apply the usual cut-off: a PHQ-8 total of 10 or more."""
    return None if phq8 is None else int(phq8 >= _PHQ8_CUT_OFF)


def sex_of(row: Row, *columns: str) -> Sex | None:
    """Return the first answer in these columns that is female or male. Any other answer is unknown."""
    with isolated():
        return next((_SEXES[answer] for column in columns if (answer := row.answer(column)) in _SEXES), None)
    return None


def age_of(row: Row, column: str = "age") -> float | None:
    """Return an age in years. A top-coded one such as "90 and above" gives its bound."""
    with isolated():
        top_coded = _TOP_CODED.fullmatch(row.answer(column) or "")
        return float(top_coded[1]) if top_coded else row.number(column, 0, 125)
    return None


def settled(answers: Sequence[tuple[Row, T]], what: str) -> T | Skipped:
    """Return the answer on which rows agree. Where they differ, none is believed, and the rows are named."""
    first_row, first = answers[0]
    for row, answer in answers:
        if answer != first:
            reason = f"these rows give one {what} two values, so neither is used. Correct or remove one."
            return Skipped(f"{first_row.place} and {row.place}", reason)
    return first
