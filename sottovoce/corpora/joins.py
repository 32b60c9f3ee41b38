"""Labels and attributes from rows that describe a person or a visit, joined on participant and session.

What a person is given depends on their own rows alone, as user-level DP requires.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from sottovoce.corpora.cohort import Cohort, Participant, Recording, Sex, Skipped
from sottovoce.corpora.faults import NotIsolatedError, at_a_real_site, misfit
from sottovoce.corpora.ids import person_key
from sottovoce.corpora.labels import Answer
from sottovoce.corpora.redcap import visit_of
from sottovoce.corpora.rows import Row
from sottovoce.corpora.tables import Table
from sottovoce.corpora.text import counted, listed, shown
from sottovoce.corpora.values import AGE, SEX, Target
from sottovoce.errors import SottovoceError
from sottovoce.tasks import Attribute, Task

_WARNINGS = {
    "other visit": "For {people}, {name} was given only at a visit with no recording, such as enrolment, and "
    "labels all their recordings. If it changes between visits, check that the sessions are named alike.",
    "conflict": "For {people}, rows disagree on {name}, so it is left missing. sottovoce check names them.",
    "overruled": "For {people}, {name} differs from a row about the person, which is not used.",
}


def rows_of(people: Iterable[str], table: Table) -> dict[str, list[Row]]:
    """Group a second table's rows by the corpus's ids. Anyone else's rows stay under the id as written.

    An id may differ from the corpus's in letter case, Unicode form or a BIDS ``sub-``, unless it is then
    another person's, or could be either of two.
    """
    spellings = defaultdict(set)
    for person in people:
        spellings[person_key(person)].add(person)
    by_id = table.rows_by_id(
        "participant", lambda line: person_key(line.text("participant") or "") in spellings
    )
    owned: dict[str, list[Row]] = defaultdict(list)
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


def joined(cohort: Cohort, answers: Mapping[str, Sequence[Answer]], targets: Iterable[Target]) -> Cohort:
    """Fill in the labels, attributes, sex and age that the cohort lacks, from each participant's answers."""
    people = list(cohort.participants)
    conflicts = []
    faults: Counter[tuple[str, str]] = Counter()
    unmatched = []
    for target in targets:
        for index, person in enumerate(people):
            join = _Join(target, answers.get(person.id, ()))
            if join.answers and person.recordings:
                people[index] = join.filled(person)
                conflicts += join.conflicts
                faults.update((fault, target.name) for fault in sorted(join.faults))
                unmatched += join.unmatched
    for (fault, name), count in faults.items():
        cohort = cohort.warned(_WARNINGS[fault].format(people=counted(count, "person", "people"), name=name))
    if unmatched:
        rows = counted(len({answer.place for answer in unmatched}), "row")
        sessions = listed(dict.fromkeys(answer.session or "" for answer in unmatched))
        cohort = cohort.passing_over(
            f"The labels on {rows} were not used, because the person has no recording in that session: "
            f"{sessions}. If a session has two names, give one as a code of session in a data dictionary."
        )
    return replace(cohort, participants=tuple(people), skipped=(*cohort.skipped, *dict.fromkeys(conflicts)))


class _Join:
    """One person's answers for one target, and what was amiss in joining them."""

    def __init__(self, target: Target, answers: Iterable[Answer]) -> None:
        self._target = target
        self.answers = [answer for answer in answers if target in answer.values]
        self.conflicts: list[Skipped] = []
        self.faults: set[str] = set()
        self.unmatched: list[Answer] = []

    def filled(self, person: Participant) -> Participant:
        target = self._target
        if target is AGE:
            youngest = min(answer.values[AGE] for answer in self.answers)
            return replace(person, age=youngest) if person.age is None else person
        if isinstance(target, Task):
            return replace(person, recordings=tuple(self._labelled(person.recordings)))
        value = self._agreed(self.answers, "person")
        known = person.attribute(target.name)
        if target is SEX:
            known = SEX.classes.index(person.sex) if person.sex else None
        if value is None or known is not None:
            if value not in (None, known):
                self.faults.add("overruled")
            return person
        if target is SEX:
            return replace(person, sex=cast(Sex, SEX.classes[int(value)]))
        assert isinstance(target, Attribute)
        return replace(person, attributes=(*person.attributes, (target.name, int(value))))

    def _labelled(self, recordings: Sequence[Recording]) -> Iterable[Recording]:
        """Give each recording its session's label, else one with no session, else the person's only one."""
        name = self._target.name
        general = [answer for answer in self.answers if answer.session is None]
        by_session = self._by_session({recording.session for recording in recordings if recording.session})
        if not general and not any(by_session.values()) and all(r.label(name) is None for r in recordings):
            label = self._agreed(self.answers, "person")
            if label is not None and any(by_session):
                self.faults.add("other visit")
            return [recording.with_labels({name: label}) for recording in recordings]
        used = {id(answer) for answers in (general, *by_session.values()) for answer in answers}
        self.unmatched = [answer for answer in self.answers if id(answer) not in used]
        return [
            recording.with_labels(
                {name: self._label(recording, by_session.get(recording.session) or general)}
            )
            for recording in recordings
        ]

    def _by_session(self, sessions: Iterable[str]) -> dict[str | None, list[Answer]]:
        """Return each session's answers. An arm counts only where both sides name one."""
        by_name = defaultdict(list)
        for answer in self.answers:
            if answer.session:
                visit = visit_of(answer.session)
                by_name[visit.name].append((visit.arm, answer))
        found: dict[str | None, list[Answer]] = {}
        for session in sessions:
            name, arm = visit_of(session)
            found[session] = [
                answer for other, answer in by_name[name] if arm == other or None in (arm, other)
            ]
        return found

    def _label(self, recording: Recording, answers: list[Answer]) -> float | None:
        name = self._target.name
        own = recording.label(name)
        if own is None:
            return self._agreed(answers, "visit") if answers else None
        differing = [answer for answer in answers if answer.values[self._target] != own]
        if differing and differing[0].session:
            fault = f"{name} differs from that of {shown(recording.name)}, which is of the same session."
            misfit(SottovoceError(f"{differing[0].place}: {fault} Correct one of the two."))
            return None
        if differing:
            self.faults.add("overruled")
        return own

    def _agreed(self, answers: Sequence[Answer], whose: str) -> float | None:
        values = [(answer.place, answer.values[self._target]) for answer in answers]
        value = settled(values, f"{whose}'s {self._target.name}")
        if isinstance(value, Skipped):
            self.conflicts.append(value)
            self.faults.add("conflict")
            return None
        return value


def settled(values: Sequence[tuple[str, float]], what: str) -> float | Skipped:
    """Return the value on which places agree. Where they differ, none is believed, and two are named."""
    first_place, first = values[0]
    for place, value in values:
        if value != first:
            reason = f"these rows give one {what} two values, so neither is used. Correct or remove one."
            return Skipped(f"{first_place} and {place}", reason)
    return first
