"""The cohort table, or "Table 1": people by label, sex, age band and each declared attribute.

The variables and their values come from the study, and never from the data.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sottovoce.corpora.cohort import Participant
from sottovoce.corpora.exclusions import label_name
from sottovoce.evaluation.metadata import AGE_BANDS, SEXES, groups_of
from sottovoce.tasks import Attribute, Classes, Numbers, Score, Task

UNKNOWN = "not recorded"
_DEVIATIONS = 1.96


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
