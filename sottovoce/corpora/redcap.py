"""What REDCap's exports mean by their own columns: events, checkboxes and the status of a form."""

import re
from functools import lru_cache
from typing import NamedTuple

from sottovoce.corpora.accounts import Doubt, Reading
from sottovoce.corpora.rows import Column, Header, Row
from sottovoce.corpora.text import plain, value_key

# Each is given as a raw export has it, and as an export with labels does.
_EVENT = re.compile(r"(.+)_arm_(\d+)|(.+) \(arm (\d+):.*\)")
_CHECKBOX = re.compile(r"(.+?)(___.+| \(choice=.*\))")
_STATUS = re.compile(r".+_complete|complete\?")
_BOOKKEEPING = re.compile(r"redcap_repeat_\w+|repeat (instrument|instance)")
_MARKERS = ("record_id", "Record ID", "redcap_event_name", "Event Name", "redcap_repeat_instance")
_INCOMPLETE = ("", "0", "incomplete")
_UNTICKED = ("", "0", "unchecked")


class Visit(NamedTuple):
    """A session's name, in the form in which ``Visit 1`` equals ``visit_1_arm_1``, and any arm."""

    name: str
    arm: str | None


@lru_cache(maxsize=4096)
def visit_of(session: str) -> Visit:
    """Split a session into its name and its arm. No sign or digit is dropped."""
    name = plain(session).removeprefix("ses-")
    arm = None
    if event := _EVENT.fullmatch(name):
        name, arm = filter(None, event.groups())
    return Visit(value_key(name).replace("_", " "), arm)


def is_export(header: Header) -> bool:
    """Say whether a table came from REDCap."""
    return any(map(header.titled, _MARKERS))


def is_bookkeeping(title: str) -> bool:
    """Say whether a column only tells repeated forms apart."""
    return bool(_BOOKKEEPING.fullmatch(plain(title)))


def with_form_status(reading: Reading, row: Row, column: Column) -> Reading:
    """Doubt a value on a form that is marked incomplete.

    REDCap exports 0 for each checkbox of a form that nobody has opened, so those count as missing.
    """
    status, boxes = _form(row.header, column.position)
    if status is None or _code(row, status) not in _INCOMPLETE:
        return reading
    if boxes and all(_code(row, box) in _UNTICKED for box in boxes):
        return Reading(reading.written, "missing", doubt=Doubt.UNANSWERED)
    return reading._replace(doubt=Doubt.INCOMPLETE)


def _code(row: Row, position: int) -> str:
    return value_key(row.cells[position]) if position < len(row.cells) else ""


@lru_cache(maxsize=256)
def _form(header: Header, position: int) -> tuple[int | None, list[int]]:
    """Return where a column's form has its status, which follows its fields, and where its checkboxes are."""
    titles = [plain(title[:1000]) for title in header.titles]
    questions = [match and match[1] for match in map(_CHECKBOX.fullmatch, titles)]
    boxes = [box for box, question in enumerate(questions) if question and question == questions[position]]
    status = next((n for n in range(position, len(titles)) if _STATUS.fullmatch(titles[n])), None)
    if status is None or status == position or titles[status] in header.dictionary.ignored:
        return None, boxes
    return (status if boxes or is_export(header) else None), boxes
