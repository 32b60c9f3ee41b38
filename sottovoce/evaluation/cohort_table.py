"""The cohort table, or "Table 1": people by label, sex, age band and each declared attribute.

The variables and their values come from the study, and never from the data.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sottovoce.corpora.cohort import Participant
from sottovoce.corpora.exclusions import label_name
from sottovoce.evaluation.estimates import FEWEST_PEOPLE
from sottovoce.evaluation.metadata import AGE_BANDS, SEXES, BySite, groups_of
from sottovoce.tasks import Attribute, Classes, DataSpec, Numbers, Score, Task

UNKNOWN = "not recorded"
_DEVIATIONS = 1.96
_QUARTILES = (0.25, 0.5, 0.75)


def variables_of(tasks: Sequence[Task], attributes: Sequence[Attribute]) -> dict[str, tuple[str, ...]]:
    """Return the values of each variable. The last is for people who have none."""
    values = {task.name: label_names(task) for task in tasks}
    values |= {"sex": SEXES, "age": AGE_BANDS}
    values |= {attribute.name: attribute.classes for attribute in attributes}
    return {variable: (*names, UNKNOWN) for variable, names in values.items()}


def label_names(task: Task) -> tuple[str, ...]:
    """Return what a task's labels are called. A score is split at its cutoff."""
    if isinstance(task, Classes):
        return task.classes
    labels = (-np.inf, np.inf) if isinstance(task, Score) else (0, 1)
    return tuple(label_name(task, label) for label in labels)


def person_cells(
    person: Participant, tasks: Sequence[Task], attributes: Sequence[Attribute]
) -> dict[str, Numbers]:
    """Return what a person adds to each variable, which adds up to 1.

    Someone whose recordings have different labels is shared among them.
    """
    found = {task.name: [label_name(task, label) for label in person.labels(task.name)] for task in tasks}
    for variable, value in groups_of(person, attributes).items():
        found[variable] = [value] if value else []
    cells: dict[str, Numbers] = {}
    for variable, values in variables_of(tasks, attributes).items():
        indices = [values.index(value) for value in found[variable]] or [len(values) - 1]
        cells[variable] = np.bincount(indices, minlength=len(values)) / len(indices)
    return cells


def exact_table(sites: BySite, spec: DataSpec) -> dict[str, Any]:
    """Return the table with no noise, as JSON data: ``everyone``, ``by_outcome`` and ``by_site``."""
    by_site = {site: [speaker.participant for speaker in speakers] for site, speakers in sites.items()}
    everyone = [person for people in by_site.values() for person in people]
    tasks = [task for task in spec.tasks if any(person.labels(task.name) for person in everyone)]
    variables = variables_of(tasks, spec.attributes)
    cells = {id(person): person_cells(person, tasks, spec.attributes) for person in everyone}

    def column(name: str, people: Sequence[Participant]) -> dict[str, Any]:
        counts = {}
        for variable, values in variables.items():
            total = sum((cells[id(person)][variable] for person in people), np.zeros(len(values)))
            counts[variable] = dict(zip(values, map(round, total.tolist()), strict=True))
        ages = [person.age for person in people if person.age is not None]
        return {
            "name": name,
            "people": len(people),
            "recordings": sum(len(person.recordings) for person in people),
            "age_quartiles": np.quantile(ages, _QUARTILES).tolist() if len(ages) >= FEWEST_PEOPLE else None,
            "counts": counts,
        }

    by_outcome = []
    for task in tasks:
        for index, label in enumerate(label_names(task)):
            people = [person for person in everyone if cells[id(person)][task.name][index]]
            if people:
                by_outcome.append(column(f"{task.name} {label}", people))
    return {
        "everyone": column("everyone", everyone),
        "by_outcome": by_outcome,
        "by_site": [column(site, people) for site, people in by_site.items() if len(by_site) > 1],
    }


def noised_rows(
    variables: Mapping[str, Sequence[str]], sums: Mapping[str, Numbers], noise: float
) -> list[dict[str, Any]]:
    """Return the table's rows, from sums that have noise of this deviation in each cell.

    Every variable counts the same people. Making their totals agree takes some noise out of each cell.
    """
    total_weight = sum(1 / len(cells) for cells in sums.values())
    people = sum(cells.mean() for cells in sums.values()) / total_weight
    total_variance = noise**2 / total_weight
    rows = [_row("people", "all", people, total_variance)]
    for variable, values in variables.items():
        size = len(values)
        counts = sums[variable] + (people - sums[variable].sum()) / size
        variance = noise**2 * (1 - 1 / size) + total_variance / size**2
        rows += [_row(variable, value, count, variance) for value, count in zip(values, counts, strict=True)]
    return rows


def _row(variable: str, value: str, count: float, variance: float) -> dict[str, Any]:
    margin = _DEVIATIONS * variance**0.5
    return {
        "variable": variable,
        "value": value,
        "count": max(0, round(count)),
        "low": max(0, round(count - margin)),
        "high": max(0, round(count + margin)),
        "swamped": bool(count <= margin),  # it cannot be told from nobody
    }
