"""The cohort table: each person counts once in each variable, and the intervals cover the true counts."""

from types import SimpleNamespace

import numpy as np
import pytest

from sottovoce.evaluation.cohort_table import noised_rows, person_cells, variables_of
from sottovoce.tasks import AGITATION, DEPRESSION, Attribute, Binary

SMOKER = Attribute(name="smoker", column="smoker", classes=("no", "yes"))
VARIABLES = variables_of([DEPRESSION], [])
TRUE_COUNTS = {"depression": [400, 230, 0], "sex": [350, 275, 5], "age": [200, 200, 220, 10]}


def person(sex=None, age=None, smoker=None, **labels):
    return SimpleNamespace(
        sex=sex, age=age, labels=lambda task: labels.get(task, []), attribute=lambda _: smoker
    )


def test_a_person_counts_once_in_each_variable():
    cells = person_cells(person("male", 50, agitation=[0, 1, 2, 0.5]), [AGITATION, DEPRESSION], [SMOKER])
    assert {variable: counts.tolist() for variable, counts in cells.items()} == {
        "agitation": [0.75, 0.25, 0],
        "depression": [0, 0, 1],
        "sex": [0, 1, 0],
        "age": [0, 0, 1, 0],
        "smoker": [0, 0, 1],
    }


def test_a_task_that_has_an_attributes_name_is_one_variable():
    cells = person_cells(person(sex=None), [Binary(name="sex", column="is_female")], [])
    assert list(cells) == ["sex", "age"] and cells["sex"].tolist() == [0, 0, 1]


@pytest.mark.parametrize(("admitted", "coverage"), [(14, 0.95), (7, 0.68)])
def test_the_intervals_cover_the_true_counts(admitted, coverage):
    rng = np.random.default_rng(0)
    truth = [630, *(count for counts in TRUE_COUNTS.values() for count in counts)]
    covered = []
    for _ in range(400):
        sums = {variable: rng.normal(counts, 14) for variable, counts in TRUE_COUNTS.items()}
        rows = noised_rows(VARIABLES, sums, admitted)
        pairs = zip(rows, truth, strict=True)
        covered += [row["low"] <= count <= row["high"] for row, count in pairs if count]
    assert np.mean(covered) == pytest.approx(coverage, abs=0.03)


def test_a_cell_that_cannot_be_told_from_nobody_says_so():
    sums = {variable: np.array(counts, float) for variable, counts in TRUE_COUNTS.items()}
    swamped = [row["value"] for row in noised_rows(VARIABLES, sums, 14) if row["swamped"]]
    assert swamped == ["not recorded"] * 3
