"""The Bridge2AI-Voice phenotype tables: the labels derived from them, and any column as it stands."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sottovoce.corpora.cohort import Cohort, Sex, Skipped
from sottovoce.corpora.faults import at_a_real_site, isolated
from sottovoce.corpora.joins import Answer, joined, rows_of
from sottovoce.corpora.labels import DECLINED, age_of, depressed, settled, sex_of
from sottovoce.corpora.tables import TABLE_SUFFIXES, NoHeaderError, Row, Table, column_key, read_table, row_of
from sottovoce.corpora.tree import Tree
from sottovoce.errors import SottovoceError
from sottovoce.tasks import Attribute, Task

# PHQ-9 without its last item, on thoughts of death, is PHQ-8.
PHQ8_ITEMS = (
    "no_interest",
    "feeling_depressed",
    "trouble_sleeping",
    "no_energy",
    "no_appetite",
    "feeling_bad_self",
    "trouble_concentrate",
    "move_speak_slow",
)
PHQ_ANSWERS = ("Not at all", "Several days", "More than half the days", "Nearly every day")

_POINTS = {
    written: points
    for points, answer in enumerate(PHQ_ANSWERS)
    for written in (answer.lower(), f"{points}", f"{points}.0", f"{points},0")
}
_NOT_PHENOTYPE = ("sites", "sottovoce-transcripts")
_ANY_VISIT = "*"


def visit_key(written: str) -> str:
    """Return a session's id as tables, parquet rows and folder names all give it."""
    return written.casefold().removeprefix("ses-")


@dataclass(frozen=True)
class Answers:
    """One label, by participant and visit. ``None`` marks rows that contradict each other."""

    values: dict[tuple[str, str], float | None]
    conflicts: tuple[Skipped, ...] = ()

    def key_for(self, person: str, visit: str, *, only_visit: bool) -> tuple[str, str] | None:
        """Find a visit's answer. One that names no visit counts only where there can be no doubt."""
        visits = (visit, _ANY_VISIT, "") if only_visit else (visit, _ANY_VISIT)
        return next(((person, named) for named in visits if (person, named) in self.values), None)


class Phenotype:
    """What a release's tables say. Release 2.x has one wide table; later ones have a table a form."""

    def __init__(self, tree: Tree, people: Collection[str]) -> None:
        self._tree = tree
        wide = tree.table("phenotype")
        self._wide = read_table(wide, ["participant_id"]) if wide else None
        self.agitation = _answers(
            self._table("custom_affect_scale", ("agitated",)),
            people,
            "custom_affect_scale_session_id",
            _agitation,
        )
        phq9 = self._table("phq9", PHQ8_ITEMS)
        self.depression = _answers(phq9, people, "phq_9_session_id", lambda row: depressed(_phq8(row)))
        self.phq8 = _answers(phq9, people, "phq_9_session_id", _phq8)
        self._demographics: dict[str, list[Row]] = defaultdict(list)
        for table in filter(None, (self._table("demographics", ()), self._table("participant", ()))):
            for person, rows in rows_of(people, table, "participant_id").items():
                self._demographics[person] += rows

    def sex(self, person: str) -> Sex | None:
        """Return sex at birth from the better-filled column that has it; unknown where rows disagree."""
        for column in ("sex_at_birth", "sex_assigned_at_birth"):
            if sexes := {sex for row in self._demographics[person] if (sex := sex_of(row, column))}:
                return sexes.pop() if len(sexes) == 1 else None
        return None

    def age(self, person: str) -> float | None:
        """Return the age at the first visit."""
        return min(
            (age for row in self._demographics[person] if (age := age_of(row)) is not None), default=None
        )

    def _table(self, name: str, columns: tuple[str, ...]) -> Table | None:
        if path := self._tree.table(name):
            return read_table(path, ["participant_id", *columns])
        return self._wide if self._wide and all(map(self._wide.has, columns)) else None


def _answers(
    table: Table | None, people: Collection[str], visit_column: str, value_of: Callable[[Row], float | None]
) -> Answers:
    if table is None:
        return Answers({})
    has_visits = table.has(visit_column) or table.has("session_id")
    given: dict[tuple[str, str], list[tuple[Row, float]]] = defaultdict(list)
    for person, rows in rows_of(people, table, "participant_id").items():
        for row in rows:
            with isolated():
                if (value := value_of(row)) is not None:
                    visit = (
                        visit_key(row.text(visit_column, "session_id") or "") if has_visits else _ANY_VISIT
                    )
                    given[person, visit].append((row, value))
    agreed = {key: settled(rows, "visit's label") for key, rows in given.items()}
    return Answers(
        {key: None if isinstance(value, Skipped) else value for key, value in agreed.items()},
        tuple(value for value in agreed.values() if isinstance(value, Skipped)),
    )


def _agitation(row: Row) -> float | None:
    rating = None if row.answer("agitated") == DECLINED else row.number("agitated", 0, 10)
    return None if rating is None else rating * 4 / 10


def _phq8(row: Row) -> float | None:
    answers = {item: answer for item in PHQ8_ITEMS if (answer := row.answer(item)) not in (None, DECLINED)}
    for item, answer in answers.items():
        if answer not in _POINTS:
            raise row.fault(item, f"Write 0 to 3, or one of: {', '.join(PHQ_ANSWERS)}.")
    return sum(_POINTS[str(answer)] for answer in answers.values()) if len(answers) == 8 else None


def with_phenotype_columns(cohort: Cohort, tree: Tree, targets: Sequence[Task | Attribute]) -> Cohort:
    """Read these tasks and attributes from whichever phenotype tables have their columns.

    ``diagnosis.NAME`` is 1 for a person in that diagnosis table, and 0 for anyone else in ``control``.
    """
    if not targets:
        return cohort
    answers: dict[str, list[Answer]] = defaultdict(list)
    people = [person.id for person in cohort.participants]
    columns: list[str] = []
    skipped, diagnoses = [], {}
    for path in filter(lambda path: _is_phenotype(tree, path), tree.files):
        try:
            table = read_table(path, ["participant_id"])
        except SottovoceError as error:
            if at_a_real_site() and not isinstance(error, NoHeaderError):
                raise  # one person's row may be the cause, and must not take everyone's answers away
            skipped.append(Skipped(tree.name_of(path), str(error)))
            continue
        columns += table.header
        rows = [
            (person, row) for person, own in rows_of(people, table, "participant_id").items() for row in own
        ]
        if path.parent.name.lower() == "diagnosis":
            diagnoses[f"diagnosis.{path.stem.lower()}"] = dict(rows)
        if any(table.has(target.column) for target in targets):
            forms = [name for name in table.header if column_key(name).endswith("sessionid")]
            for person, row in rows:
                with isolated():
                    answers[person].append(
                        Answer(row, row.text(*forms if len(forms) == 1 else ["session_id"]))
                    )
    controls = diagnoses.pop("diagnosis.control", {})
    for column, cases in diagnoses.items():
        for person, row in (controls | cases).items():
            answers[person].append(Answer(row_of(row.place, {column: int(person in cases)})))
    cohort = replace(
        cohort, columns=(*cohort.columns, *columns, *diagnoses), skipped=(*cohort.skipped, *skipped)
    )
    return joined(cohort, answers, targets)


def _is_phenotype(tree: Tree, path: Path) -> bool:
    name = tree.name_of(path).lower()
    return (
        path.suffix.lower() in TABLE_SUFFIXES
        and ("phenotype" in name or name.count("/") == 0)
        and path.stem not in _NOT_PHENOTYPE
    )
