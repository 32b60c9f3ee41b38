"""What a user's table holds that nothing reads, and what a study names that no table holds.

Names are compared loosely here, but only to suggest. No suggestion changes what is read.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from sottovoce.corpora import redcap
from sottovoce.corpora.cohort import Cohort, UnusedColumn
from sottovoce.corpora.dictionary import REPEAT_INSTANCE
from sottovoce.corpora.labels import columns_of, is_built_in
from sottovoce.corpora.rows import Header
from sottovoce.corpora.tables import Table
from sottovoce.corpora.text import letters_and_digits, listed, nearest, plain, shown
from sottovoce.corpora.values import Target
from sottovoce.errors import SottovoceError

# What other tools and languages call our columns.
_OTHER_NAMES = {
    "path": "file filename filepath audio wav",
    "participant": "patient subject pid mrn studyid paciente",
    "start": "offset begin beginning onset from tmin xmin t0",
    "end": "stop duration dur length finish to until tmax xmax t1",
    "phq8": "phq phq9",
    "depression": "depressed mdd",
    "agitation": "agitated",
    "sex": "gender sexo sexe sesso geschlecht geslacht género",
    "age": "edad âge età alter leeftijd idade",
    "site": "centre center hospital clinic institution redcapdataaccessgroup",
    "session": "visit timepoint wave event visita visite",
    "speaker": "spk spkr talker role who tier",
    "transcript": "text sentence utterance transcription",
    "channel": "track chan",
}
_TOO_COMMON = {"to", "from", "t0", "t1", "who"}  # to count as a word of a longer name
_PHQ_ITEM = re.compile(r"(.*phq.*?)0?([1-9])")


def meant_for(title: str, names: Sequence[str]) -> str | None:
    """Return the name, of these, that a heading may be meant for."""
    words = re.findall(r"[^\W_]+", plain(re.sub("(?<=[a-z])(?=[A-Z])", " ", title[:100])))
    runs = {"".join(words[first:last]) for first in range(len(words)) for last in (first + 1, first + 2)}
    for name in names:
        spellings = {letters_and_digits(name), *_OTHER_NAMES.get(name, "").split()}
        if letters_and_digits(title) in spellings or (spellings - _TOO_COMMON) & runs:
            return name
    return nearest(title, names, cutoff=0.8)


def phq_items(titles: Iterable[str]) -> list[str]:
    """Return the headings that number the PHQ's items, such as ``phq_1`` to ``phq_9``, in order."""
    series: dict[str, dict[str, str]] = defaultdict(dict)
    for title in titles:
        if item := _PHQ_ITEM.fullmatch(plain(title[:100])):
            series[item[1]][item[2]] = title
    items = next((items for items in series.values() if {"7", "8"} <= items.keys()), {})
    return [items[number] for number in sorted(items)]


def with_columns(cohort: Cohort, table: Table, names: Sequence[str]) -> Cohort:
    """Note a user's table in a cohort: what it offers, and what is left over once ``names`` are read."""
    cohort = replace(
        cohort,
        columns=(*cohort.columns, *table.titles),
        found_columns=(*cohort.found_columns, *filter(table.has, names)),
        unused_columns=(*cohort.unused_columns, *unused_columns(table, names)),
    )
    return cohort.passing_over(*passed_over(table, names))


def unused_columns(table: Table, names: Sequence[str]) -> Iterator[UnusedColumn]:
    """Yield each column that none of ``names`` reads, with any absent name that it may be meant for."""
    for header in table.headers:
        read = {column.title for name in names for column in header.columns(name)}
        absent = [name for name in names if not header.columns(name)]
        items = phq_items(header.titles)
        for title in dict.fromkeys(header.titles):
            is_expected = title in read or plain(title) in header.dictionary.ignored
            if title and not is_expected and not redcap.is_bookkeeping(title):
                meant = None if title in items else meant_for(title, absent)
                yield UnusedColumn(title, header.table, meant, header.line)


def passed_over(table: Table, names: Sequence[str]) -> Iterator[str]:
    """Name the sheets, repeat instances and questionnaire items that were not read as a user may expect."""
    if table.unread_sheets:
        yield (
            f"In {table.path.name}, these sheets were not read: {listed(table.unread_sheets)}. "
            "List each under sheets or ignore in a data dictionary."
        )
    items = phq_items(table.titles)
    if items and "phq8" in names and not table.has("phq8"):
        eighth = next(title for title in items if title.endswith("8"))
        yield (
            f"In {table.path.name}, {shown(eighth)} is an item of the questionnaire and not the PHQ-8 "
            "total, so nobody is labelled from it. Make phq8 the sum of the first eight items in a data "
            "dictionary."
        )
    if "session" in names:
        yield from filter(None, (_repeats(table, header) for header in table.headers))


def _repeats(table: Table, header: Header) -> str | None:
    instance = next(filter(None, map(header.titled, REPEAT_INSTANCE)), None)
    if not instance or not any(row.cell(instance) for row in table.rows if row.header is header):
        return None
    declared = {*header.dictionary.ignored, *map(plain, header.dictionary.entry("session").titles)}
    session = header.column("session")
    if plain(instance.title) in declared or session is None:
        return None
    if session.title == instance.title:
        done = "was taken for the session. If its numbers are not the visits', list it under ignore"
    else:
        done = (
            f"was passed over, so the repeats within one {shown(session.title)} must agree. If its numbers "
            "are the visits', make it the session"
        )
    return f"In {header.table}, {instance.title} {done} in a data dictionary."


def column_warnings(unused: Iterable[UnusedColumn]) -> list[str]:
    """Warn of the unused columns that look like ours, whose values would otherwise be missed unnoticed."""
    alike = defaultdict(list)
    for column in unused:
        if column.nearest not in (None, "speaker"):  # the manifest warns of a speaker only if there are two
            alike[column.nearest].append(shown(column.name))
    return [
        f"There is no {name} column, and nothing reads {' or '.join(titles[:3])}. If that is what it holds"
        + (", in seconds from the start of the file" if name in ("start", "end") else "")
        + ", rename it or name it in a data dictionary."
        for name, titles in alike.items()
    ]


def require_columns(cohorts: Sequence[Cohort], place: str, needed: Collection[str] | None) -> None:
    """Refuse a task or an attribute whose column no corpus has. ``place`` names the corpora.

    Agitation and depression may be absent, since every study has them unless it declares others.
    """
    spec = cohorts[0].spec
    found = {plain(name) for cohort in cohorts for name in cohort.found_columns}
    titles = list(dict.fromkeys(title for cohort in cohorts for title in cohort.columns))
    targets: list[Target] = [*spec.per_recording, *spec.attributes]
    for target in targets:
        optional = is_built_in(target) or (needed is not None and target.name not in needed)
        if optional or not found.isdisjoint(map(plain, columns_of(target))):
            continue
        alike = (title for title in titles if meant_for(title, [target.column]))
        close = nearest(target.column, titles) or next(alike, None)
        unused = (column for cohort in cohorts for column in cohort.unused_columns if column.name == close)
        where = next((f" (line {column.line} of {column.table})" for column in unused if column.line), "")
        hint = f"Did you mean {shown(close)}{where}?" if close else f"The columns are {listed(titles, 20)}."
        raise SottovoceError(
            f"{place}: has no column {shown(target.column)}, from which the study reads {target.name}. "
            f"{hint} Rename the column, or say which is {shown(target.column)} in a data dictionary."
        )
