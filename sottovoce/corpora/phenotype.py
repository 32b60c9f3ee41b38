"""The Bridge2AI-Voice phenotype tables: the labels derived from them, and any column as it stands."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from sottovoce.corpora.cohort import Cohort, Participant, Skipped
from sottovoce.corpora.dictionary import Dictionary, Entry
from sottovoce.corpora.faults import at_a_real_site, isolated
from sottovoce.corpora.joins import joined, rows_of
from sottovoce.corpora.labels import Answer, LabelReader, columns_of
from sottovoce.corpora.rows import Header, Row, row_of
from sottovoce.corpora.tables import SPREADSHEET_SUFFIXES, NoHeaderError, Table, read_table
from sottovoce.corpora.text import counted, letters_and_digits, plain
from sottovoce.corpora.tree import Tree
from sottovoce.corpora.values import AGE, SEX, Target
from sottovoce.errors import SottovoceError
from sottovoce.tasks import DataSpec, Score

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
PHQ_POINTS = {plain(answer): str(points) for points, answer in enumerate(PHQ_ANSWERS)}

_RELEASE = Dictionary(
    entries={
        "participant": Entry(titles=("participant_id",)),
        "session": Entry(titles=("phq_9_session_id",)),
        "phq8": Entry(items=PHQ8_ITEMS, codes=PHQ_POINTS),
    },
    ignored=frozenset({"depression"}),  # release 2.x's checkbox for a diagnosis, whose blank is not "healthy"
)
_DERIVED = ("agitation", "depression", "phq8")
_RATING = Score(name="agitation", column="agitated", range=(0, 10))
_ASSIGNED_SEX = replace(SEX, column="sex_assigned_at_birth")
_DERIVED_SEX = replace(SEX, column="sex_at_birth")  # the release works it out from gender identity
_NOT_PHENOTYPE = ("sites", "sottovoce-transcripts")
_Answers = dict[str, list[Answer]]  # by participant


def visit_key(written: str) -> str:
    """Return a session's id as tables, parquet rows and folder names all give it."""
    return written.casefold().removeprefix("ses-")


def with_phenotype(cohort: Cohort, tree: Tree, spec: DataSpec, dictionary: Dictionary) -> Cohort:
    """Give a release's people their sex, age, labels and attributes."""
    agitation = [task for task in spec.tasks if plain(task.column) == "agitation"]
    depression = [task for task in spec.tasks if plain(task.column) in ("depression", "phq8")]
    others = [task for task in spec.per_recording if plain(task.column) not in _DERIVED]
    cohort = _with_demographics(replace(cohort, columns=_DERIVED, found_columns=_DERIVED), tree)
    if agitation:
        cohort = _with_agitation(cohort, tree, agitation)
    if depression:
        cohort = _with_depression(cohort, tree, depression)
    if others or spec.attributes:
        cohort = _with_other_columns(cohort, tree, [*others, *spec.attributes], dictionary)
    return cohort


def _form(cohort: Cohort, tree: Tree, name: str, *required: str) -> Iterator[tuple[Participant, list[Row]]]:
    """Yield each person's rows of a form. Release 2.x has one wide table for all of them."""
    own_table = tree.table(name)
    if path := own_table or tree.table("phenotype"):
        table = read_table(path, ["participant", *(required if own_table else ())], _RELEASE)
        rows = rows_of((person.id for person in cohort.participants), table)
        yield from ((person, rows[person.id]) for person in cohort.participants if person.id in rows)


def _with_demographics(cohort: Cohort, tree: Tree) -> Cohort:
    people: dict[str, list[Row]] = defaultdict(list)
    for name in ["demographics"] if tree.table("phenotype") else ["demographics", "participant"]:
        for person, rows in _form(cohort, tree, name):
            people[person.id] += rows
    reader = LabelReader()
    answers: _Answers = defaultdict(list)
    for who, rows in people.items():
        with isolated():
            sex = _ASSIGNED_SEX if any(row.answer(_ASSIGNED_SEX.column) for row in rows) else _DERIVED_SEX
            for row in rows:
                values: dict[Target, float | None] = {
                    SEX: reader.value(row, sex),
                    AGE: reader.value(row, AGE),
                }
                known = {target: value for target, value in values.items() if value is not None}
                answers[who].append(Answer(row.place, None, known))
    return joined(reader.finish(cohort), answers, [SEX, AGE])


def _with_agitation(cohort: Cohort, tree: Tree, tasks: Sequence[Target]) -> Cohort:
    """The item asks how someone generally feels, so it is one label a person: the mean of their answers."""
    reader = LabelReader()
    answers: _Answers = {}
    for person, rows in _form(cohort, tree, "custom_affect_scale", _RATING.column):
        ratings = [reader.value(row, _RATING) for row in rows]
        if given := [rating for rating in ratings if rating is not None]:
            mean = row_of(
                rows[0].place, "each person's mean, times 0.4", {"agitation": fmean(given) * 4 / 10}
            )
            answers[person.id] = [reader.answer(mean, tasks)]
    warning = (
        "Bridge2AI-Voice asks how agitated people generally feel, so agitation is one label a person. It "
        "says nothing of how they felt at a visit, and cannot teach a model to follow a change in them."
    )
    return joined(reader.finish(cohort), answers, tasks).warned(
        warning if answers else _no_answers("agitation")
    )


def _with_depression(cohort: Cohort, tree: Tree, tasks: Sequence[Target]) -> Cohort:
    """An answer never moves to another visit. One that names no visit counts if there is only one."""
    reader = LabelReader()
    answers: _Answers = defaultdict(list)
    unmatched = 0
    for person, rows in _form(cohort, tree, "phq9", *PHQ8_ITEMS):
        visits = {recording.session for recording in person.recordings}
        for row in rows:
            with isolated():
                visit = visit_key(row.text("session") or "") or None
                answer = reader.answer(row, tasks, visit)
                is_of_the_person = not visit and (len(visits) == 1 or not row.header.column("session"))
                if answer.values and (visit in visits or is_of_the_person):
                    answers[person.id].append(answer)
                elif answer.values:
                    unmatched += 1
    if unmatched:
        cohort = cohort.warned(
            f"{counted(unmatched, 'PHQ-8 answer matches', 'PHQ-8 answers match')} no visit with speech."
        )
    elif not answers:
        cohort = cohort.warned(_no_answers("PHQ-8"))
    return joined(reader.finish(cohort), answers, tasks)


def _no_answers(label: str) -> str:
    return (
        f"No {label} answers were found for these people. They belong in the phenotype tables, beside the "
        "recordings. If they are there, check that the ids have kept their leading zeros."
    )


def _with_other_columns(
    cohort: Cohort, tree: Tree, targets: Sequence[Target], dictionary: Dictionary
) -> Cohort:
    """Read these tasks and attributes from whichever phenotype tables have their columns."""
    people = {person.id for person in cohort.participants}
    skipped: list[Skipped] = []
    tables = list(_phenotype_tables(tree, dictionary.with_titles("participant", "participant_id"), skipped))
    reader = LabelReader()
    answers: _Answers = defaultdict(list)
    for table in (*tables, *_diagnoses(tables, people)):
        found = tuple(filter(table.has, columns_of(*targets)))
        cohort = replace(
            cohort, columns=cohort.columns + table.titles, found_columns=cohort.found_columns + found
        )
        rows = rows_of(people, table) if found else {}
        for who in sorted(people & rows.keys()):
            answers[who] += [reader.answer(row, targets, _session(row)) for row in rows[who]]
    return joined(reader.finish(replace(cohort, skipped=(*cohort.skipped, *skipped))), answers, targets)


def _phenotype_tables(tree: Tree, dictionary: Dictionary, skipped: list[Skipped]) -> Iterator[Table]:
    for path in tree.files:
        name = tree.name_of(path)
        is_phenotype = "phenotype" in name.lower() or "/" not in name
        if is_phenotype and path.suffix.lower() in SPREADSHEET_SUFFIXES and path.stem not in _NOT_PHENOTYPE:
            try:
                yield read_table(path, ["participant"], dictionary)
            except SottovoceError as error:
                if at_a_real_site() and not isinstance(error, NoHeaderError):
                    raise  # one person's row may be the cause, and must not take everyone's answers away
                skipped.append(Skipped(name, str(error)))


def _diagnoses(tables: Sequence[Table], people: set[str]) -> Iterator[Table]:
    """Yield a table of ``diagnosis.NAME``: 1 for those in that table, and 0 for the others in ``control``."""
    lists = {
        table.path.stem.lower(): table for table in tables if table.path.parent.name.lower() == "diagnosis"
    }
    controls = rows_of(people, lists.pop("control")) if "control" in lists else {}
    for name, table in lists.items():
        header = Header(
            str(table.path), table.path.name, ["participant_id", f"diagnosis.{name}"], table.dictionary
        )
        cases = rows_of(people, table)
        rows = [Row(header, 0, [who, "1" if who in cases else "0"]) for who in controls | cases]
        yield replace(table, headers=[header], rows=rows)


def _session(row: Row) -> str | None:
    """A form's table heads its sessions with the form's name, as in ``vhi_session_id``."""
    titles = [title for title in row.header.titles if letters_and_digits(title).endswith("sessionid")]
    return row.cell(row.header.titled(titles[0] if len(titles) == 1 else "session_id")) or None
