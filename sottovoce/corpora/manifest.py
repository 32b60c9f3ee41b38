"""The manifest: a table of recordings that describes any corpus."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sottovoce.audio.sources import AudioFile
from sottovoce.corpora import redcap
from sottovoce.corpora.audio_paths import AudioFinder
from sottovoce.corpora.cohort import Cohort, Participant, Recording, Skipped
from sottovoce.corpora.columns import column_warnings, passed_over, unused_columns, with_columns
from sottovoce.corpora.dictionary import REPEAT_INSTANCE, Dictionary, dictionary_for
from sottovoce.corpora.faults import isolated, misfit
from sottovoce.corpora.ids import suspect_ids
from sottovoce.corpora.joins import joined
from sottovoce.corpora.labels import Answer, LabelReader, columns_of, is_depression, targets_of
from sottovoce.corpora.rows import Row
from sottovoce.corpora.speakers import is_participant_speaking, speaker_messages
from sottovoce.corpora.tables import Table, read_table
from sottovoce.corpora.text import counted, listed, same_text, shown
from sottovoce.corpora.values import AGE, SEX
from sottovoce.errors import SottovoceError
from sottovoce.progress import SILENT, Progress
from sottovoce.tasks import DataSpec, Task

AUDIO_COLUMNS = ("path", "start", "end", "channel", "speaker")
OTHER_COLUMNS = ("participant", "site", "session", "task", "transcript")
_BLANK_PATH = "path is blank. Fill it in, or remove the row."


def manifest_items(
    path: Path, progress: Progress = SILENT, dictionary: Path | None = None
) -> list[tuple[str, AudioFile]]:
    """Return each recording's path as written, and its audio. Only the ``path`` column is needed."""
    table = read_table(path, ["path"], dictionary_for(path, dictionary))
    warnings = [
        *table.dictionary.doubts(),
        *column_warnings(unused_columns(table, AUDIO_COLUMNS)),
        *passed_over(table, AUDIO_COLUMNS),
        *speaker_messages(table),
    ]
    for warning in warnings:
        progress.warn(warning)
    finder = AudioFinder(path.parent)
    table.refuse_swallowed_rows("path", finder.has_audio)
    return [(row.name("path") or "", finder.source(row)) for row in _recording_rows(table)]


def manifest_people(path: Path, dictionary: Path | None = None) -> list[str]:
    """Return whose each of ``manifest_items`` is."""
    table = read_table(path, ["path", "participant"], dictionary_for(path, dictionary))
    rows = _recording_rows(table)
    for row in rows:
        if not row.name("participant"):
            raise row.error("participant is blank. Say whose recording it is.")
    return [same_text(row.name("participant") or "") for row in rows]


def _recording_rows(table: Table) -> list[Row]:
    if not table.rows:
        raise SottovoceError(f"{table.path}: has a header but no rows. Add a row for each recording.")
    for row in table.rows:
        if not row.text("path") and (row.text("start") or row.text("end") or not row.text("participant")):
            raise row.error(_BLANK_PATH)
    rows = [row for row in table.rows if row.text("path") and is_participant_speaking(row)]
    if not rows:
        raise SottovoceError(
            f"{table.path}: no row has a path and the participant as its speaker. Check both."
        )
    return rows


@dataclass
class _Person:
    """What has been read of one person's rows."""

    recordings: dict[AudioFile, tuple[Row, Recording]] = field(default_factory=dict)
    visits: list[Answer] = field(default_factory=list)  # of rows with no path
    answers: list[Answer] = field(default_factory=list)  # of all rows
    sites: set[str] = field(default_factory=set)
    skipped: list[Skipped] = field(default_factory=list)


def read_manifest(path: Path, spec: DataSpec, dictionary: Dictionary) -> Cohort:
    """Read a manifest. A row with no path describes a person or a visit, as in a REDCap export."""
    table = read_table(path, ["path", "participant"], dictionary)
    if not table.rows:
        misfit(SottovoceError(f"{path}: has a header but no rows. Add a row for each recording."))
    finder = AudioFinder(path.parent)
    ids = {row.cell(row.header.column("participant")) for row in table.rows}
    rows_by_id = table.rows_by_id(
        "participant", lambda line: line.text("participant") in ids or finder.has_audio(line)
    )
    reader = LabelReader()
    people: dict[str, _Person] = {}
    for who, rows in rows_by_id.items():
        people[who] = _Person()
        for row in rows:
            with isolated():
                _add_row(people[who], row, spec, reader, finder)
    cohort = Cohort(
        name="manifest",
        layout="manifest",
        participants=tuple(_participant(who, person, spec) for who, person in people.items()),
        skipped=tuple(skip for person in people.values() for skip in person.skipped),
        suspect_ids=suspect_ids(who for who, person in people.items() if person.recordings),
        has_recorded_tasks=table.has("task"),
    )
    visits = {who: one.visits for who, one in people.items()}
    cohort = joined(reader.finish(cohort), visits, spec.per_recording)
    cohort = joined(cohort, {who: one.answers for who, one in people.items()}, [*spec.attributes, SEX, AGE])
    cohort = with_columns(cohort, table, [*AUDIO_COLUMNS, *columns_of(*targets_of(spec)), *OTHER_COLUMNS])
    return _with_moves(cohort, people).passing_over(*speaker_messages(table))


def _add_row(person: _Person, row: Row, spec: DataSpec, reader: LabelReader, finder: AudioFinder) -> None:
    written = row.name("path")
    if written is None and (row.text("start") or row.text("end")):
        raise row.error(_BLANK_PATH)
    if written and not is_participant_speaking(row):
        return
    source = finder.source(row) if written else None
    answer = reader.answer(row, targets_of(spec), row.name("session"))
    if written and source:
        name = written if len(written) <= 300 else shown(written)
        recording = Recording(
            source=source,
            name=f"{name} ({row.position})" if source.spans or source.channel else name,
            session=answer.session,
            task=row.name("task"),
            transcript=row.text("transcript"),
        ).with_labels({task.name: answer.values.get(task) for task in spec.per_recording})
        person.recordings[source] = _without_repeat(person, source, row, recording, spec.tasks)
    else:
        person.visits.append(answer)
        if not redcap.is_export(row.header):
            reason = "path is blank, so the row only describes the person or the visit."
            person.skipped.append(Skipped(row.place, reason))
    person.answers.append(answer)
    if site := row.name("site"):
        person.sites.add(same_text(site))


def _without_repeat(
    person: _Person, source: AudioFile, row: Row, recording: Recording, tasks: Sequence[Task]
) -> tuple[Row, Recording]:
    """Keep the first of a person's rows for the same audio. A later one must not contradict it."""
    if source not in person.recordings:
        return row, recording
    first_row, first = person.recordings[source]
    person.skipped.append(Skipped(row.place, f"it repeats {first_row.position}. Remove one of the two."))
    for task in tasks:
        if first.label(task.name) != recording.label(task.name):
            misfit(_conflict(first_row.place, row.place, "the same audio has two different labels"))
            first = first.with_labels({task.name: None})
    return first_row, first


def _conflict(first: str, second: str, fault: str) -> SottovoceError:
    return SottovoceError(f"{first} and {second.rpartition(', ')[2]}: {fault}. Correct one of the rows.")


def _participant(who: str, person: _Person, spec: DataSpec) -> Participant:
    sexes = {answer.values[SEX]: answer.place for answer in person.answers if SEX in answer.values}
    if len(sexes) > 1:
        first, second = sexes.values()
        misfit(_conflict(first, second, "one participant has two sexes, so two people may share an id"))
    recordings = [recording for _, recording in person.recordings.values()]
    for task in filter(is_depression, spec.tasks):
        if conflict := _conflict_within_a_visit(person, task):
            misfit(conflict)
            recordings = [recording.with_labels({task.name: None}) for recording in recordings]
    if not recordings:
        person.skipped.append(Skipped(f"participant {shown(who)}", "no row has a path."))
    return Participant(id=who, recordings=tuple(recordings), site=min(person.sites, default=None))


def _conflict_within_a_visit(person: _Person, task: Task) -> SottovoceError | None:
    visits: dict[object, tuple[Row, float]] = {}
    for row, recording in person.recordings.values():
        label = recording.label(task.name)
        if recording.session and label is not None:
            repeats = [row.cell(row.header.titled(title)) for title in REPEAT_INSTANCE]
            first_row, first = visits.setdefault((recording.session, *repeats), (row, label))
            if first != label:
                fault = "one participant has two depression labels in one session"
                return _conflict(first_row.place, row.place, fault)
    return None


def _with_moves(cohort: Cohort, people: dict[str, _Person]) -> Cohort:
    notes = [
        f"Participant {shown(who)} is listed at {listed(sorted(person.sites))}, and is kept at the first."
        for who, person in people.items()
        if person.recordings and len(person.sites) > 1
    ]
    if not notes:
        return cohort
    return replace(cohort, local_notes=tuple(notes)).warned(
        f"{counted(len(notes), 'person is', 'people are')} listed at more than one site. All of a person's "
        "recordings are kept at one of them, since privacy is promised to the whole person."
    )
