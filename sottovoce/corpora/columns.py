"""Columns that nothing reads, and columns that a study names but no corpus has."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from sottovoce.corpora.cohort import Cohort, UnusedColumn
from sottovoce.corpora.labels import columns_of, is_built_in, targets_of
from sottovoce.corpora.tables import Table, column_key
from sottovoce.corpora.text import nearest, plain, shown
from sottovoce.errors import SottovoceError

# What other tools call our columns. They are pointed out and never read, since units and codings differ.
_OTHER_NAMES = {
    "start": "offset begin beginning onset from tmin xmin t0",
    "end": "stop duration dur length finish to until tmax xmax t1",
    "phq8": "phq phq9",
    "depression": "depressed mdd",
    "agitation": "agitated",
    "sex": "gender",
    "site": "centre center hospital clinic institution redcapdataaccessgroup",
    "session": "visit timepoint wave event",
    "transcript": "text sentence utterance transcription",
    "channel": "track chan",
}


def unused_columns(table: Table, read: Sequence[str]) -> list[UnusedColumn]:
    """Name each column that is not among those ``read``, with any absent one that it may be meant for."""
    keys, absent = set(map(column_key, read)), [column for column in read if not table.has(column)]
    return [
        UnusedColumn(name, table.path.name, _meant_for(name, absent), table.header_line)
        for name in dict.fromkeys(table.header)
        if name and column_key(name) not in keys and not column_key(name).startswith("redcaprepeat")
    ]


def _meant_for(name: str, known: Sequence[str]) -> str | None:
    words = re.findall(r"[^\W_]+", plain(re.sub("(?<=[a-z])(?=[A-Z])", " ", name[:100])))
    runs = {"".join(words[first:last]) for first in range(len(words)) for last in (first + 1, first + 2)}
    for column in known:
        names = {column_key(column), *_OTHER_NAMES.get(column, "").split()}
        if column_key(name) in names or (names - {"to", "from", "t0", "t1"}) & runs:
            return column
    return nearest(name, known, cutoff=0.8)


def column_warnings(unused: Iterable[UnusedColumn]) -> list[str]:
    """Warn of the unused columns that look like ours, whose values would otherwise be missed unnoticed."""
    alike: dict[str | None, list[str]] = defaultdict(list)
    for column in unused:
        alike[column.nearest].append(shown(column.name))
    return [
        f"There is no {known} column, and nothing reads {' or '.join(names[:3])}. "
        f"Rename it to {known} if that is what it holds"
        + (", in seconds from the start of the file." if known in ("start", "end") else ".")
        for known, names in alike.items()
        if known
    ]


def require_columns(cohorts: Sequence[Cohort], place: str, needed: Collection[str] | None) -> None:
    """Refuse a task or an attribute whose column no corpus has. ``place`` names the corpora.

    Agitation and depression may be absent, since every study has them unless it declares others.
    """
    spec = cohorts[0].spec
    found = list(dict.fromkeys(name for cohort in cohorts for name in cohort.columns if name))
    keys = set(map(column_key, found))
    for target in targets_of(spec):
        optional = is_built_in(target) or (needed is not None and target.name not in needed)
        if optional or keys & set(map(column_key, columns_of(target))):
            continue
        close = nearest(target.column, found) or next(
            (name for name in found if _meant_for(name, [target.column])), None
        )
        spare = (column for cohort in cohorts for column in cohort.unused_columns if column.name == close)
        hint = next((f" (line {column.line} of {column.table})" for column in spare), "")
        listed = ", ".join(map(shown, found[:20])) + (", ..." if len(found) > 20 else "")
        raise SottovoceError(
            f"{place}: has no column {shown(target.column)}, from which the study reads {target.name}. "
            + (f"Did you mean {shown(close)}{hint}? " if close else f"The columns are {listed}. ")
            + "Rename the column, or name it in the study with column:."
        )
