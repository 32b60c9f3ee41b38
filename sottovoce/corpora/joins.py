"""Labels and attributes from rows that describe a person or a visit, joined on participant and session.

What a person is given depends on their own rows alone, as user-level DP requires.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sottovoce.corpora.cohort import Cohort, Participant, Recording, Skipped
from sottovoce.corpora.columns import unused_columns
from sottovoce.corpora.faults import NotIsolatedError, at_a_real_site, isolated, misfit
from sottovoce.corpora.ids import lenient_id, person_key
from sottovoce.corpora.labels import age_of, columns_of, settled, sex_of, targets_of, value_of
from sottovoce.corpora.tables import Row, Table, read_table
from sottovoce.corpora.text import counted, listed, plain, shown
from sottovoce.errors import SottovoceError
from sottovoce.tasks import Attribute, Task

_PARTICIPANT_COLUMNS = ("participant", "participant_id", "record_id")
_SESSION_COLUMNS = ("session", "session_id", "redcap_event_name", "Event Name")
_WARNINGS = {
    "other visit": "For {people}, {name} was given only at a visit with no recording, such as enrolment, and "
    "labels all their recordings. If it changes between visits, check that the sessions are named alike.",
    "conflict": "For {people}, rows disagree on {name}, so it is left missing. sottovoce check names them.",
    "overruled": "For {people}, {name} differs from a row about the person, which is not used.",
}


@dataclass(frozen=True)
class Answer:
    """A row about one person, and the session that it names, if any."""

    row: Row
    session: str | None = None


def joined(
    cohort: Cohort, answers: Mapping[str, Sequence[Answer]], targets: Iterable[Task | Attribute]
) -> Cohort:
    """Fill in the labels and attributes that the cohort lacks, from each participant id's answers."""
    people, skipped, faults = list(cohort.participants), [], Counter[tuple[str, str]]()
    for target in targets:
        for index, person in enumerate(people):
            read = ((answer, value_of(answer.row, target)) for answer in answers.get(person.id, ()))
            if given := [(answer, value) for answer, value in read if value is not None]:
                join = _Join(given)
                people[index] = (
                    join.attribute(person, target)
                    if isinstance(target, Attribute)
                    else join.labels(person, target)
                )
                skipped += join.conflicts
                faults.update((fault, target.name) for fault in sorted(join.faults))
    warnings = (
        _WARNINGS[fault].format(people=counted(count, "person", "people"), name=name)
        for (fault, name), count in faults.items()
    )
    skipped = list(dict.fromkeys([*cohort.skipped, *skipped])) if skipped else list(cohort.skipped)
    return replace(cohort, participants=tuple(people), skipped=tuple(skipped)).warned(*warnings)


class _Join:
    """One person's values in one column."""

    def __init__(self, given: list[tuple[Answer, float]]) -> None:
        self._all = [(answer.row, value) for answer, value in given]
        self._by_session: dict[str, list[tuple[Row, float]]] = defaultdict(list)
        for answer, value in given:
            self._by_session[_session_key(answer.session)].append((answer.row, value))
        self.conflicts: list[Skipped] = []
        self.faults: set[str] = set()

    def attribute(self, person: Participant, attribute: Attribute) -> Participant:
        value = self._agreed(self._all, f"person's {attribute.name}")
        known = person.attribute(attribute.name)
        if value is None or known is not None:
            self.faults |= {"overruled"} if value not in (None, known) else set()
            return person
        return replace(person, attributes=(*person.attributes, (attribute.name, int(value))))

    def labels(self, person: Participant, task: Task) -> Participant:
        at_a_recorded_visit = any(
            _session_key(r.session) in self._by_session or r.label(task.name) is not None
            for r in person.recordings
        )
        labels = [self._label(recording, task, at_a_recorded_visit) for recording in person.recordings]
        recordings = (r.with_labels({task.name: y}) for r, y in zip(person.recordings, labels, strict=True))
        return replace(person, recordings=tuple(recordings))

    def _label(self, recording: Recording, task: Task, at_a_recorded_visit: bool) -> float | None:
        session, label = _session_key(recording.session), recording.label(task.name)
        rows = self._by_session.get(session) or self._by_session.get("")
        if label is not None:
            if differing := [row for row, value in rows or () if value != label]:
                if session and session in self._by_session:
                    fault = f"{task.name} differs from that of {shown(recording.name)}, which was recorded in"
                    misfit(differing[0].error(f"{fault} the same session. Correct one of the two."))
                    return None
                self.faults.add("overruled")
            return label
        if rows:
            return self._agreed(rows, f"visit's {task.name}")
        if at_a_recorded_visit:
            return None
        label = self._agreed(self._all, f"person's {task.name}")
        if session and label is not None:
            self.faults.add("other visit")
        return label

    def _agreed(self, rows: list[tuple[Row, float]], what: str) -> float | None:
        if isinstance(value := settled(rows, what), Skipped):
            self.conflicts.append(value)
            self.faults.add("conflict")
            return None
        return value


def _session_key(session: str | None) -> str:
    """Make ``Visit 1``, ``ses-visit01`` and REDCap's ``visit_1_arm_1`` one session."""
    name = re.sub(r"^ses-|[.,]0$|_arm_\d+$| \(arm \d+:.*\)$", "", plain(session or ""))
    return " ".join(part.lstrip("0") or "0" for part in re.findall(r"\d+|[^\W\d_]+", name))


def rows_of(people: Iterable[str], table: Table, *columns: str) -> dict[str, list[Row]]:
    """Group a second table's rows by the corpus's ids. Anyone else's rows stay under the id as written.

    An id may differ from the corpus's in letter case, Unicode form or a BIDS ``sub-``, unless it is then
    another person's, or could be either of two.
    """
    spellings = defaultdict(set)
    for person in people:
        spellings[person_key(person)].add(person)

    def is_row(line: Row) -> bool:
        return person_key(line.text(*columns) or "") in spellings

    owned: dict[str, list[Row]] = defaultdict(list)
    by_id = table.rows_by_id(*columns, is_row=is_row)
    for written, rows in by_id.items():
        owners = sorted(spellings.get(person_key(written), [written]))
        if written in owners:
            owned[written] += rows
        elif len(owners) > 1:
            fault = f"{shown(written)} could be any of {listed(owners)}. Write the id as the corpus does."
            raise NotIsolatedError(f"{rows[0].place}: {fault}")
        elif owners[0] in by_id and at_a_real_site():
            misfit(rows[0].error(f"{shown(written)} may not be {shown(owners[0])}. Spell each id one way."))
        else:
            owned[owners[0]] += rows
    return dict(owned)


def with_label_table(cohorts: Sequence[Cohort], path: Path) -> list[Cohort]:
    """Join the study's table of labels to each corpus. It may also give sex and age."""
    table = read_table(path, [_PARTICIPANT_COLUMNS])
    ids = {person.id for cohort in cohorts for person in cohort.participants}
    rows: dict[str, list[Answer]] = defaultdict(list)
    for owner, own in rows_of(ids, table, *_PARTICIPANT_COLUMNS).items():
        for row in own:
            with isolated():
                answer = Answer(row, row.name(*_SESSION_COLUMNS))
                rows[owner].append(answer)
    if not ids & rows.keys():
        cure = "Check that the ids have kept their leading zeros."
        misfit(SottovoceError(f"{path}: names nobody in the corpus. {cure}"))
    spare = {lenient_id(person_key(key)): answers[0].row for key, answers in rows.items() if key not in ids}
    spec = cohorts[0].spec
    targets = targets_of(spec)
    read = [column for target in targets for column in columns_of(target)]
    read += ["sex", "age", *filter(table.has, (*_PARTICIPANT_COLUMNS, *_SESSION_COLUMNS))]
    read += [] if any(map(table.has, _SESSION_COLUMNS)) else ["session"]
    results: list[Cohort] = []
    for cohort in cohorts:
        answers = {person.id: rows[person.id] for person in cohort.participants if person.id in rows}
        absent = [
            person.id for person in cohort.participants if person.recordings and person.id not in answers
        ]
        cohort = replace(
            joined(cohort, answers, targets),
            columns=(*cohort.columns, *table.header),
            unused_columns=(*cohort.unused_columns, *(() if results else unused_columns(table, read))),
        )
        people = tuple(
            _with_demographics(person, answers.get(person.id, [])) for person in cohort.participants
        )
        notes = [
            f"Participant {shown(person)} is not in {path.name}, but a similar id is on line {alike.line}."
            for person in absent
            if (alike := spare.get(lenient_id(person_key(person))))
        ]
        if absent and (answers or notes):
            cohort = cohort.warned(
                f"{counted(len(absent), 'person has', 'people have')} no row in the table of labels. "
                "Check that the ids have kept their leading zeros."
            )
        results.append(replace(cohort, participants=people, local_notes=(*cohort.local_notes, *notes)))
    return results


def _with_demographics(person: Participant, answers: Sequence[Answer]) -> Participant:
    sexes = {sex for answer in answers if (sex := sex_of(answer.row, "sex"))}
    ages = [age for answer in answers if (age := age_of(answer.row)) is not None]
    return replace(
        person,
        sex=person.sex or (sexes.pop() if len(sexes) == 1 else None),
        age=min(ages, default=None) if person.age is None else person.age,
    )
