"""What each cell of a label's column was taken for, so that nothing is passed over unseen."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from sottovoce.corpora.text import counted, plain, shown

_MOST_LISTED = 100  # values of one status, in JSON
_MOST_NAMED = 10  # in a message
_DECLARE = "Say what it means under codes or missing in a data dictionary."


class Doubt(StrEnum):
    """Why a user should hear of a value. Each is the end of its message."""

    NOT_UNDERSTOOD = f"That was not understood. {_DECLARE}"
    MISSING = f"That was read as missing. {_DECLARE}"
    SEX = f"That was not read, and counts as unknown, because tables disagree on such codes. {_DECLARE}"
    INCOMPLETE = "The form is marked incomplete there, and the value was read all the same."
    UNANSWERED = (
        "The form is incomplete and no box is ticked, so that was read as missing. To read it as no, list "
        "the form's status column under ignore in a data dictionary."
    )


class Reading(NamedTuple):
    """What one cell was taken for."""

    written: str
    status: Literal["read", "missing", "not understood"]
    value: float | None = None  # 0 or 1, a score, or the index of a class
    meaning: str = ""  # the value in words
    doubt: Doubt | None = None


@dataclass(frozen=True)
class Account:
    """How many cells of one column were read in each way, the commonest first."""

    name: str
    table: str
    column: str
    counts: tuple[tuple[Reading, int], ...]

    def message(self, doubt: Doubt) -> str:
        """Name the values to which a doubt applies."""
        values = [
            f"{shown(one.written)} on {counted(n, 'row')}" for one, n in self.counts if one.doubt == doubt
        ]
        more = ", and more" if len(values) > _MOST_NAMED else ""
        return f"In {self.table}, {shown(self.column)} is {', '.join(values[:_MOST_NAMED])}{more}. {doubt}"

    def messages(self) -> list[str]:
        """Return all that the user should hear of."""
        readings = [reading for reading, _ in self.counts]
        messages = [self.message(doubt) for doubt in Doubt if any(one.doubt == doubt for one in readings)]
        letters = [one.written for one in readings if one.doubt == Doubt.SEX and len(one.written) == 1]
        foreign = [letter for letter in letters if letter.isalpha()]
        if foreign and any(plain(one.written) == "m" and one.meaning == "male" for one in readings):
            messages.append(
                f"In {self.table}, 'M' was read as male, but beside {foreign[0]!r} it may mean a woman, as "
                f"for mujer. {_DECLARE}"
            )
        return messages

    def facts(self) -> dict[str, Any]:
        """Return the account as JSON data, with the total and the commonest values of each status."""
        totals: Counter[str] = Counter()
        values: dict[str, list[dict[str, Any]]] = {"read": [], "missing": [], "not understood": []}
        for reading, count in self.counts:
            totals[reading.status] += count
            values[reading.status].append(
                {"value": reading.written[:200], "as": reading.meaning, "rows": count}
            )
        statuses = {
            status.replace(" ", "_"): {"rows": totals[status], "values": found[:_MOST_LISTED]}
            for status, found in values.items()
        }
        return {"name": self.name, "table": self.table, "column": self.column, **statuses}
