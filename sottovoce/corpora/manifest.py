"""The manifest: a table of recordings that describes any corpus."""

import re
from collections import defaultdict
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from sottovoce.audio.sources import AudioFile
from sottovoce.corpora.cohort import Cohort, Participant, Recording, Skipped
from sottovoce.corpora.labels import PHQ8_HIGHEST, age_of, counted, depressed, sex_of
from sottovoce.corpora.tables import Row, Table, column_key, read_table, same_text
from sottovoce.errors import SottovoceError

_OPTIONAL = ("site", "session", "start", "end", "agitation", "depression", "phq8", "sex", "age", "transcript")
_LATEST_SECONDS = 1_000_000


@dataclass(frozen=True)
class _Entry:
    row: Row
    person: str
    source: AudioFile
    recording: Recording


def manifest_items(path: Path) -> list[tuple[str, AudioFile]]:
    """Return each row's path as written, and its audio. Only the ``path`` column is needed."""
    return [(_written_path(row), _source(row, path.parent)) for row in _read(path, ["path"]).rows]


def read_manifest(path: Path) -> Cohort:
    """Read a manifest with ``path`` and ``participant`` columns."""
    table = _read(path, ["path", "participant"])
    entries, skipped = _without_repeats([_entry(row, path.parent) for row in table.rows])
    people: dict[str, list[_Entry]] = defaultdict(list)
    for entry in entries:
        people[entry.person].append(entry)
    return Cohort(
        name="manifest",
        layout="manifest",
        participants=tuple(_participant(person, listed) for person, listed in people.items()),
        skipped=tuple(skipped),
        warnings=(*_column_warnings(table), *_people_warnings(people), *_label_warnings(table)),
        local_notes=tuple(
            f"Participant {person} is listed at {' and '.join(sorted(sites))}, and is kept at {min(sites)}."
            for person, listed in people.items()
            if len(sites := _sites(listed)) > 1
        ),
    )


def _read(path: Path, required: list[str]) -> Table:
    table = read_table(path, required)
    if not table.rows:
        raise SottovoceError(f"{path}: has a header but no rows. Add a row for each recording.")
    return table


def _written_path(row: Row) -> str:
    written = row.text("path")
    if written is None:
        raise row.error("path is blank. Fill it in, or remove the row.")
    return written


def _source(row: Row, folder: Path) -> AudioFile:
    written = _written_path(row)
    path = folder / written.replace("\\", "/")
    start, end = row.number("start", 0, _LATEST_SECONDS), row.number("end", 0, _LATEST_SECONDS)
    if end is not None and end <= (start or 0):
        raise row.error(
            f"end ({end:g}) is not after start ({start or 0:g}). Give both in seconds from the file's start."
        )
    return AudioFile(path.absolute(), ((start or 0.0, end),) if start or end else ())


def _entry(row: Row, folder: Path) -> _Entry:
    source, person = _source(row, folder), row.text("participant")
    if person is None:
        raise row.error(
            "participant is blank. Privacy is promised to each person, so say whose recording it is."
        )
    stated, from_score = row.yes_no("depression"), depressed(row.number("phq8", 0, PHQ8_HIGHEST))
    recording = Recording(
        source=source,
        name=_written_path(row) + (f" (line {row.line})" if source.spans else ""),
        session=row.text("session"),
        agitation=row.number("agitation", 0, 4),
        depression=from_score if stated is None else stated,
        transcript=row.text("transcript"),
    )
    return _Entry(row, same_text(person), source, recording)


def _without_repeats(entries: list[_Entry]) -> tuple[list[_Entry], list[Skipped]]:
    """Drop rows that repeat an earlier one, and refuse those that contradict it."""
    kept: dict[AudioFile, _Entry] = {}
    skipped = []
    for entry in entries:
        first = kept.setdefault(entry.source, entry)
        if first is entry:
            continue
        if first.person != entry.person:
            raise _conflict(first, entry, "the same audio belongs to two participants")
        if _labels(first) != _labels(entry):
            raise _conflict(first, entry, "the same audio has two different labels")
        skipped.append(Skipped(entry.row.place, f"it repeats line {first.row.line}. Remove one of the two."))
    return list(kept.values()), skipped


def _labels(entry: _Entry) -> tuple[float | None, int | None]:
    return entry.recording.agitation, entry.recording.depression


def _conflict(first: _Entry, second: _Entry, fault: str) -> SottovoceError:
    return SottovoceError(f"{first.row.place} and line {second.row.line}: {fault}. Correct one of the rows.")


def _participant(person: str, entries: list[_Entry]) -> Participant:
    sexed = [(sex, entry) for entry in entries if (sex := sex_of(entry.row, "sex"))]
    for sex, entry in sexed:
        if sex != sexed[0][0]:
            raise _conflict(
                sexed[0][1], entry, "one participant has two sexes, so two people may share an id"
            )
    visits: dict[str, _Entry] = {}
    for entry in entries:
        if entry.recording.session and entry.recording.depression is not None:
            first = visits.setdefault(entry.recording.session, entry)
            if first.recording.depression != entry.recording.depression:
                raise _conflict(first, entry, "one participant has two depression labels in one session")
    ages = [age for entry in entries if (age := age_of(entry.row)) is not None]
    return Participant(
        id=person,
        recordings=tuple(entry.recording for entry in entries),
        sex=sexed[0][0] if sexed else None,
        age=min(ages, default=None),
        site=min(_sites(entries), default=None),
    )


def _sites(entries: list[_Entry]) -> set[str]:
    return {same_text(site) for entry in entries if (site := entry.row.text("site"))}


def _column_warnings(table: Table) -> list[str]:
    """Point out a header that is nearly one of ours, whose values would be ignored unnoticed."""
    others = [key for name in table.header if (key := column_key(name)) not in _OPTIONAL]
    return [
        f"The manifest has no {column} column, but one with a similar name, which is ignored. "
        f"Rename it to {column} if that is what it holds."
        for column in _OPTIONAL
        if not table.has(column)
        and (get_close_matches(column, others, cutoff=0.8) or (column == "sex" and "gender" in others))
    ]


def _people_warnings(people: dict[str, list[_Entry]]) -> list[str]:
    warnings = []
    if moved := sum(len(_sites(entries)) > 1 for entries in people.values()):
        warnings.append(
            f"{counted(moved, 'person is', 'people are')} listed at more than one site. All of a person's "
            "recordings are kept at one of them, since privacy is promised to the whole person."
        )
    if alike := len(people) - len({re.sub(r"(?<!\d)0+(?=\d)|\.0$|\s", "", id_.casefold()) for id_ in people}):
        warnings.append(
            f"{counted(alike, 'participant id differs', 'participant ids differ')} from another only by "
            "case, spaces or zeros. They count as different people; if they are not, the privacy guarantee "
            "does not hold for them. Spell each person's id one way."
        )
    return warnings


def _label_warnings(table: Table) -> list[str]:
    warnings = []
    pairs = [(row.yes_no("depression"), depressed(row.number("phq8", 0, PHQ8_HIGHEST))) for row in table.rows]
    if differing := sum(pair in ((0, 1), (1, 0)) for pair in pairs):
        warnings.append(
            f"On {counted(differing, 'row')}, depression disagrees with phq8; depression is used."
        )
    if unread := sum(bool(row.answer("sex")) and not sex_of(row, "sex") for row in table.rows):
        warnings.append(
            f"On {counted(unread, 'row')}, sex is not female, male, F or M, and counts as unknown. "
            "Numeric codes are not read, because corpora disagree on them."
        )
    return warnings
