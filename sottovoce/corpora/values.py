"""What one cell means as a label, an attribute, a sex or an age."""

import re
import unicodedata
from collections.abc import Sequence

from sottovoce.corpora.accounts import Doubt, Reading
from sottovoce.corpora.dictionary import PHQ8_ITEM_COUNT
from sottovoce.corpora.rows import PERHAPS_MISSING, Column, Row, row_of
from sottovoce.corpora.text import plain, printable, value_key
from sottovoce.tasks import Attribute, Binary, Classes, Grouping, Score, Task

Target = Task | Attribute


class SexColumn(Attribute):
    """Sex, of which any answer but female or male is unknown, and no error."""


class AgeColumn(Score):
    """Age in years, which is a class of its own so that no study's task equals it."""


SEX = SexColumn(name="sex", column="sex", classes=("female", "male"))
AGE = AgeColumn(name="age", column="age", range=(0, 125))
PHQ8 = Score(name="phq8", column="phq8", range=(0, 24))
PHQ_ITEM_RANGE = (0, 3)
_SEX_WORDS = {"female": 0, "woman": 0, "male": 1, "man": 1}
_SEX_LETTERS = {"f": 0, "m": 1}
_AGE_BOUND = re.compile(  # as de-identified tables give the oldest: "> 89", "90+", "90 years or older"
    r"(?:[<>]=?|[\u2264\u2265]|=>|over|above|older than|under)? ?(\d{1,3}) ?\+?(?: ?(?:years?|yrs?|y))?"
    r"(?: ?\+| plus| (?:and|or|&) (?:above|over|older|more|up))?"
)


def reading_of(row: Row, target: Target, columns: Sequence[Column]) -> Reading:
    """Read a target's cell, or the sum of its items. Raise if it is not understood."""
    column = columns[0]
    if column.entry.items:
        return _sum(row, target, columns)
    written = row.cell(column)
    is_coded = value_key(written) in column.entry.codes
    value: float | None
    if isinstance(target, SexColumn):
        # Where a dictionary gives codes, an M that it leaves out is not assumed to be English.
        letters = _SEX_LETTERS if is_coded or not column.entry.codes else {}
        value = (_SEX_WORDS | letters).get(row.answer(column) or "")
        if value is None and row.answer(column):
            return Reading(written, "not understood", doubt=Doubt.SEX)
    elif isinstance(target, Grouping):
        text = row.text(column)
        if text and not row.is_declared_missing(column):
            return Reading(written, "read", target.parse(unicodedata.normalize("NFC", text)), text)
        value = None
    elif isinstance(target, Classes | Attribute):
        value = _class_index(row, target, column)
    elif isinstance(target, Score):
        value = _score(row, target, column)
    else:
        assert isinstance(target, Binary)
        value = row.yes_no(column)

    if value is not None:
        meaning = target.classes[int(value)] if isinstance(target, Classes | Attribute) else f"{value:g}"
        return Reading(written, "read", value, meaning)
    is_declared = is_coded or row.is_declared_missing(column)
    if written and not is_declared and value_key(written) in PERHAPS_MISSING:
        return Reading(written, "missing", doubt=Doubt.MISSING)
    return Reading(written, "missing")


def _sum(row: Row, target: Target, items: Sequence[Column]) -> Reading:
    is_phq8 = target.column == PHQ8.column and len(items) == PHQ8_ITEM_COUNT
    low, high = PHQ_ITEM_RANGE if is_phq8 else (-1e9, 1e9)
    points = [row.number(item, low, high) for item in items]
    if None in points:
        return Reading("", "missing")
    total = row_of(row.place, "", {target.column: f"{sum(filter(None, points)):g}"})
    return reading_of(total, target, total.header.columns(target.column))


def _score(row: Row, target: Score, column: Column) -> float | None:
    bound = _AGE_BOUND.fullmatch(row.answer(column) or "") if plain(target.column) == AGE.column else None
    low, high = target.range
    if bound and low <= int(bound[1]) <= high:
        return float(bound[1])
    return row.number(column, low, high)


def _class_index(row: Row, target: Classes | Attribute, column: Column) -> float | None:
    text = row.text(column)
    if text is None or row.is_declared_missing(column):
        return None
    for form in ("NFD", "NFC"):  # a study, like a table, may have been typed on a Mac
        try:
            return target.parse(unicodedata.normalize(form, text))
        except ValueError as error:
            fault = error
    if row.answer(column) is None:  # only now, so that "none" can be a class
        return None
    raise row.error(printable(f"{column.title} {fault}", 500))
