"""A map of where recordings fall, as coarse cells. It has no dot for a person or a recording."""

from typing import Any

import numpy as np
from sklearn.decomposition import PCA

from sottovoce.evaluation.estimates import FEWEST_PEOPLE
from sottovoce.evaluation.leakage.views import View
from sottovoce.evaluation.metrics import Numbers
from sottovoce.evaluation.roster import Roster, Rows

MAP_CELLS = 11  # along each side
_REACH = 2.5  # deviations of the first principal component, to each side


def embedding_map(view: View, roster: Roster, rows: Rows, task: str) -> list[dict[str, Any]]:
    """Return the cells, over two principal components, that enough different people fall in.

    Both axes have one scale, so a code with one live value is a line. Each person counts once in a cell.
    """
    points = np.pad(view.points("clip", list(rows[:, None])), ((0, 0), (0, 1)))
    if len(rows) < FEWEST_PEOPLE or not np.ptp(points, axis=0).any():
        return []
    placed = PCA(2, svd_solver="full").fit_transform(points)
    places = (
        ((placed / placed[:, 0].std() / _REACH + 1) / 2 * MAP_CELLS).astype(np.int64).clip(0, MAP_CELLS - 1)
    )
    female = np.where(roster.sex == "", np.nan, roster.sex == "female")
    cells = []
    for x, y in np.unique(places, axis=0).tolist():
        own = rows[(places == (x, y)).all(axis=1)]
        if (people := roster.people(own)) >= FEWEST_PEOPLE:
            shades = {"label": _mean(roster.labels(task), roster, own), "female": _mean(female, roster, own)}
            cells.append({"x": x, "y": y, "people": people, **shades})
    return cells


def _mean(values: Numbers, roster: Roster, rows: Rows) -> float | None:
    people = roster.by_person(rows[np.isfinite(values[rows])])
    enough = len(people) >= FEWEST_PEOPLE
    return round(float(np.mean([values[own].mean() for own in people])), 1) if enough else None
