"""The manifest: a table of recordings that describes any corpus."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sottovoce.audio.channels import parse_channel
from sottovoce.audio.decode import AUDIO_SUFFIXES, open_recording, stated_seconds
from sottovoce.audio.sources import AudioFile
from sottovoce.corpora.cohort import Cohort, Participant, Recording, Skipped
from sottovoce.corpora.columns import column_warnings, unused_columns
from sottovoce.corpora.faults import NotIsolatedError, isolated, misfit
from sottovoce.corpora.ids import suspect_ids
from sottovoce.corpora.joins import Answer, joined
from sottovoce.corpora.labels import (
    PHQ8_HIGHEST,
    age_of,
    columns_of,
    depressed,
    is_depression,
    sex_of,
    targets_of,
    value_of,
)
from sottovoce.corpora.tables import Row, Table, read_table
from sottovoce.corpora.text import counted, same_text, shown
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.progress import SILENT, Progress
from sottovoce.tasks import DEPRESSION, DataSpec, Score, Task

_AUDIO_COLUMNS = ("path", "start", "end", "channel")
_OTHER_COLUMNS = ("participant", "site", "session", "task", "sex", "age", "transcript")
_REDCAP_ID, _REDCAP_EVENT = "record_id", ("redcap_event_name", "Event Name")
_DEEPEST_SEARCH = 100
_LATEST_SECONDS = 1_000_000
_SLACK_SECONDS = 30  # an end is far past a file's end beyond twice its length and this


@dataclass(frozen=True)
class _Entry:
    row: Row
    person: str
    recording: Recording


def manifest_items(path: Path, progress: Progress = SILENT) -> list[tuple[str, AudioFile]]:
    """Return each recording's path as written, and its audio. Only the ``path`` column is needed."""
    table, files = read_table(path, ["path"]), _Files(path.parent)
    for warning in column_warnings(unused_columns(table, _AUDIO_COLUMNS)):
        progress.warn(warning)
    return [(row.name("path") or "", files.source(row)) for row in _recording_rows(table)]


def manifest_people(path: Path) -> list[str]:
    """Return whose each of ``manifest_items`` is."""
    table = read_table(path, ["path", ("participant", _REDCAP_ID)])
    column = "participant" if table.has("participant") else _REDCAP_ID
    return [_person(row, column) for row in _recording_rows(table)]


def read_manifest(path: Path, spec: DataSpec) -> Cohort:
    """Read a manifest. A row with no path describes a person or a visit, as in a REDCap export."""
    table, files = read_table(path, ["path", ("participant", _REDCAP_ID)]), _Files(path.parent)
    id_column = "participant" if table.has("participant") else _REDCAP_ID
    if not table.rows:
        misfit(SottovoceError(f"{path}: has a header but no rows. Add a row for each recording."))
    ids = {row.cells[index] for row in table.rows for index in row.indices(id_column)}

    def is_row(line: Row) -> bool:
        return line.text(id_column) in ids or files.could_be_audio(line.text("path") or "")

    rows: dict[str, list[Row]] = {}
    recorded: dict[str, list[_Entry]] = {}
    skipped: list[Skipped] = []
    is_redcap = any(map(table.has, (_REDCAP_ID, *_REDCAP_EVENT)))
    visits: dict[str, list[Answer]] = defaultdict(list)
    for person, own in table.rows_by_id(id_column, is_row=is_row).items():
        rows[person] = []
        listed = []
        for row in own:
            with isolated():
                if row.text("path"):
                    listed.append(_entry(row, person, files, spec))
                elif row.text("start", "end"):
                    raise row.error("path is blank. Fill it in, or remove the row.")
                else:
                    visits[person].append(Answer(row, _session(row)))
                    reason = "path is blank, so the row only describes the person or the visit."
                    skipped += [] if is_redcap else [Skipped(row.place, reason)]
                rows[person].append(row)
        recorded[person], repeats = _without_repeats(listed, spec)
        skipped += repeats
        if not listed:
            skipped.append(Skipped(f"participant {shown(person)}", "no row has a path."))
    moved = {person: sorted(sites) for person in recorded if len(sites := _sites(rows[person])) > 1}
    declared = [column for target in targets_of(spec) for column in columns_of(target)]
    read = [*_AUDIO_COLUMNS, *declared, *_OTHER_COLUMNS, *filter(table.has, (id_column, *_REDCAP_EVENT))]
    cohort = Cohort(
        name="manifest",
        layout="manifest",
        participants=tuple(_participant(id_, found, rows[id_], spec) for id_, found in recorded.items()),
        skipped=tuple(skipped),
        warnings=tuple(_warnings(table, [row for own in rows.values() for row in own], spec, len(moved))),
        local_notes=tuple(
            f"Participant {shown(person)} is listed at {' and '.join(map(shown, sites))}, "
            "and is kept at the first."
            for person, sites in moved.items()
        ),
        suspect_ids=suspect_ids(person for person, found in recorded.items() if found),
        has_recorded_tasks=table.has("task"),
        columns=table.header,
        unused_columns=tuple(unused_columns(table, read)),
    )
    everything = {id_: list(map(Answer, rows[id_])) for id_ in recorded}
    return joined(joined(cohort, visits, spec.tasks), everything, spec.attributes)


def _recording_rows(table: Table) -> list[Row]:
    if not table.rows:
        raise SottovoceError(f"{table.path}: has a header but no rows. Add a row for each recording.")
    for row in table.rows:
        if not row.text("path") and (row.text("start", "end") or not row.text("participant", _REDCAP_ID)):
            raise row.error("path is blank. Fill it in, or remove the row.")
    if rows := [row for row in table.rows if row.text("path")]:
        return rows
    raise table.rows[0].error("path is blank, as on every row. Fill it in.")


class _Files:
    """Finds a manifest's files as Windows and macOS would: in any letter case and Unicode form."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self._seconds: dict[Path, float] = {}

    def could_be_audio(self, written: str) -> bool:
        return Path(written).suffix.lower() in AUDIO_SUFFIXES or os.path.isfile(self._folder / written)  # noqa: PTH113

    def source(self, row: Row) -> AudioFile:
        path = self._found(row, self._folder / (row.name("path") or "").replace("\\", "/"))
        start, end = row.seconds("start", _LATEST_SECONDS), row.seconds("end", _LATEST_SECONDS)
        if end is not None and end <= (start or 0):
            raise row.error(
                f"end ({end:g}) is not after start ({start or 0:g}). "
                "Give both in seconds from the file's start."
            )
        self._refuse_far_past_the_end(row, path, "end" if end else "start", end or start or 0)
        try:
            channel = parse_channel(row.answer("channel") or "")
        except SottovoceError as error:
            raise row.error(f"{error} If the column means something else, rename it.") from error
        return AudioFile(path, ((start or 0.0, end),) if start or end else (), channel)

    def _found(self, row: Row, written: Path) -> Path:
        if os.path.lexists(written) or len(written.parts) > _DEEPEST_SEARCH:
            return written
        start = self._folder if written.is_relative_to(self._folder) else Path(written.anchor)
        alike = [start]
        for name in written.relative_to(start).parts:
            alike = [path for folder in alike for path in self._named(folder, name)]
        if len(alike) > 1:  # the second may be someone else's
            names = " or ".join(ascii(str(path.relative_to(start))) for path in alike[:2])
            fault = row.fault("path", f"That could be {names}. Write the name as it is on the disk.")
            raise NotIsolatedError(str(fault))
        return alike[0] if alike else written

    def _named(self, folder: Path, name: str) -> list[Path]:
        unlisted = [folder / name] if os.path.lexists(folder / name) else []  # such as ..
        return self._listing(folder).get(_file_key(name), unlisted)

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            with suppress(OSError):
                for path in sorted(folder.iterdir()):
                    self._listings[folder][_file_key(path.name)].append(path)
        return self._listings[folder]

    def _refuse_far_past_the_end(self, row: Row, path: Path, column: str, time: float) -> None:
        from sottovoce.audio.media import open_track

        least = (time - _SLACK_SECONDS) / 2  # the length that the file must have
        if least <= self._seconds.get(path, 0):
            return
        try:
            open_recording(path).close()
            with open_track(path, 0, set()) as track:
                stated = track.stated_seconds or 0  # which is quick, but may be too little
            self._seconds[path] = stated if stated >= least else stated_seconds(path)
        except UnusableAudioError:
            self._seconds[path] = math.inf  # it is skipped, with the reason, when it is read
        if self._seconds[path] < least:
            raise row.fault(
                column,
                f"That is far past the end of {shown(row.text('path'))}, which lasts "
                f"{self._seconds[path]:,.1f} s. Give start and end in seconds, not milliseconds or samples.",
            )


def _file_key(name: str) -> str:
    return same_text(name).casefold()


def _person(row: Row, column: str) -> str:
    if (person := row.name(column)) is None:
        raise row.error(
            f"{column} is blank. Privacy is promised to each person, so say whose recording it is."
        )
    return same_text(person)


def _session(row: Row) -> str | None:
    return row.name("session", *_REDCAP_EVENT)


def _entry(row: Row, person: str, files: _Files, spec: DataSpec) -> _Entry:
    source, written = files.source(row), row.name("path") or ""
    recording = Recording(
        source=source,
        name=(written if len(written) <= 300 else shown(written))
        + (f" (line {row.line})" if source.spans or source.channel else ""),
        session=_session(row),
        task=row.name("task"),
        transcript=row.text("transcript"),
    )
    return _Entry(row, person, recording.with_labels({task.name: value_of(row, task) for task in spec.tasks}))


def _without_repeats(entries: list[_Entry], spec: DataSpec) -> tuple[list[_Entry], list[Skipped]]:
    """Drop rows that repeat an earlier one, and refuse those that contradict it."""
    kept: dict[object, _Entry] = {}
    skipped = []
    for entry in entries:
        first = kept.setdefault(entry.recording.source, entry)
        if first is entry:
            continue
        for task in spec.tasks:
            if first.recording.label(task.name) != entry.recording.label(task.name):
                misfit(_conflict(first.row, entry.row, "the same audio has two different labels"))
                first = kept[entry.recording.source] = _without(task, first)
        skipped.append(Skipped(entry.row.place, f"it repeats line {first.row.line}. Remove one of the two."))
    return list(kept.values()), skipped


def _without(task: Task, entry: _Entry) -> _Entry:
    return replace(entry, recording=entry.recording.with_labels({task.name: None}))


def _conflict(first: Row, second: Row, fault: str) -> SottovoceError:
    return SottovoceError(f"{first.place} and line {second.line}: {fault}. Correct one of the rows.")


def _participant(person: str, entries: list[_Entry], rows: list[Row], spec: DataSpec) -> Participant:
    sexed = [(sex, row) for row in rows if (sex := sex_of(row, "sex"))]
    for sex, row in sexed:
        if sex != sexed[0][0]:
            misfit(
                _conflict(sexed[0][1], row, "one participant has two sexes, so two people may share an id")
            )
            sexed = []
            break
    visits: dict[str, _Entry] = {}
    for entry in entries if _reads_depression(spec) else ():
        if (session := entry.row.text("session")) and entry.recording.depression is not None:
            first = visits.setdefault(session, entry)
            if first.recording.depression != entry.recording.depression:
                fault = "one participant has two depression labels in one session"
                misfit(_conflict(first.row, entry.row, fault))
                entries = [_without(DEPRESSION, one) for one in entries]
    return Participant(
        id=person,
        recordings=tuple(entry.recording for entry in entries),
        sex=sexed[0][0] if sexed else None,
        age=min((age for row in rows if (age := age_of(row)) is not None), default=None),
        site=min(_sites(rows), default=None),
    )


def _reads_depression(spec: DataSpec) -> bool:
    return any(map(is_depression, spec.tasks))


def _sites(rows: list[Row]) -> set[str]:
    sites = set()
    for row in rows:
        with isolated():
            sites.add(same_text(row.name("site") or ""))
    return sites - {""}


def _warnings(table: Table, rows: list[Row], spec: DataSpec, moved: int) -> Iterator[str]:
    if moved:
        yield (
            f"{counted(moved, 'person is', 'people are')} listed at more than one site. All of a person's "
            "recordings are kept at one of them, since privacy is promised to the whole person."
        )
    if _reads_depression(spec) and table.has("depression") and table.has("phq8"):
        total = Score(name="phq8", column="phq8", range=(0, PHQ8_HIGHEST))
        pairs = ((value_of(row, DEPRESSION), depressed(value_of(row, total))) for row in rows)
        if differing := sum(pair in ((0, 1), (1, 0)) for pair in pairs):
            yield f"On {counted(differing, 'row')}, depression disagrees with phq8; depression is used."
    if unread := sum(not sex_of(row, "sex") and _has_answer(row, "sex") for row in rows):
        yield (
            f"On {counted(unread, 'row')}, sex is not female, male, F or M, and counts as unknown. "
            "Numeric codes are not read, because corpora disagree on them."
        )


def _has_answer(row: Row, column: str) -> bool:
    with isolated():
        return row.answer(column) is not None
    return False
