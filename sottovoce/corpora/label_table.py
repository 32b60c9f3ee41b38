"""A second table of labels, such as a REDCap export, joined to the corpora."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sottovoce.corpora.cohort import Cohort
from sottovoce.corpora.columns import with_columns
from sottovoce.corpora.dictionary import Dictionary
from sottovoce.corpora.faults import isolated, misfit
from sottovoce.corpora.ids import lenient_id, person_key
from sottovoce.corpora.joins import joined, rows_of
from sottovoce.corpora.labels import LabelReader, columns_of, targets_of
from sottovoce.corpora.tables import read_table
from sottovoce.corpora.text import counted, listed, shown
from sottovoce.errors import SottovoceError

_CHECK_ZEROS = "Check that the ids have kept their leading zeros."


def with_label_table(cohorts: Sequence[Cohort], path: Path, dictionary: Dictionary) -> list[Cohort]:
    """Join a table of labels to each corpus. It may also give sex and age."""
    table = read_table(
        path, ["participant"], dictionary.with_titles("participant", "participant", "participant_id")
    )
    ids = {person.id for cohort in cohorts for person in cohort.participants}
    rows = rows_of(ids, table)
    strangers = [written for written in rows if written not in ids]
    if len(strangers) == len(rows):
        misfit(SottovoceError(f"{path}: names nobody in the corpus. {_CHECK_ZEROS}"))
    similar = {lenient_id(person_key(written)): rows[written][0] for written in strangers}
    targets = targets_of(cohorts[0].spec)

    results = []
    for cohort in cohorts:
        reader = LabelReader()
        answers = defaultdict(list)
        for person in cohort.participants:
            for row in rows.get(person.id, ()):
                with isolated():
                    answers[person.id].append(reader.answer(row, targets, row.name("session")))
        cohort = joined(reader.finish(cohort), answers, targets)
        absent = [person.id for person in cohort.participants if person.recordings and person.id not in rows]
        notes = [
            f"Participant {shown(person)} is not in {path.name}, but a similar id is on {alike.position}."
            for person in absent
            if (alike := similar.get(lenient_id(person_key(person))))
        ]
        if absent and (answers or notes):
            people = counted(len(absent), "person has", "people have")
            cohort = cohort.warned(f"{people} no row in the table of labels. {_CHECK_ZEROS}")
        results.append(replace(cohort, local_notes=(*cohort.local_notes, *notes)))

    results[0] = with_columns(results[0], table, ["participant", "session", *columns_of(*targets)])
    found = tuple(filter(table.has, columns_of(*targets)))
    results[1:] = [replace(cohort, found_columns=(*cohort.found_columns, *found)) for cohort in results[1:]]
    if strangers:
        results[0] = results[0].passing_over(
            f"In {path.name}, the rows of {counted(len(strangers), 'id')} were not used, because the corpus "
            f"has no such participant: {listed(strangers)}."
        )
    return results
