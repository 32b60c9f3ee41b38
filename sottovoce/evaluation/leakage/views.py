"""What an attacker gets to see, for how long, and whom it learns from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn.decomposition import PCA

from sottovoce.evaluation.estimates import FEWEST_PEOPLE
from sottovoce.evaluation.metadata import Metadata, Rows, Split
from sottovoce.evaluation.metrics import Numbers

OBSERVATIONS = ("window", "clip", "long")  # one window, one recording, many recordings of one person

_MOST_TO_LEARN_FROM = 4000
_HALVES_A_PERSON = 8
_PARTS_A_PERSON = 4


def crossed(metadata: Metadata, rows: Rows, parts: int) -> list[Split]:
    """Partition people, evenly by sex and age, and let each part be unseen in turn."""
    people = metadata.by_person(rows)
    shuffled = [people[index] for index in np.random.default_rng(0).permutation(len(people))]
    ordered = sorted(
        shuffled,
        key=lambda clips: (metadata.attributes["sex"][clips[0]], metadata.attributes["age"][clips[0]]),
    )
    each = [np.sort(np.concatenate(ordered[part::parts])) for part in range(min(parts, len(ordered)))]
    return [Split(np.setdiff1d(rows, unseen), unseen) for unseen in each]


class View:
    """Some numbers for each window of each recording of a dataset. Columns that never vary are dropped."""

    def __init__(self, windows: Sequence[np.ndarray]) -> None:
        sizes = np.array([len(recording) for recording in windows])
        joined, starts = np.concatenate(windows).astype(np.float32), sizes.cumsum() - sizes
        live = np.ptp(joined, axis=0) > 0
        joined = joined[:, live] if live.any() else joined[:, :1]
        self.windows = np.split(joined, starts[1:])
        self.width: int = joined.shape[1]
        self._picked = joined[starts + np.random.default_rng(0).integers(sizes)].astype(np.float64)
        self._means = np.add.reduceat(joined, starts, dtype=np.float64) / sizes[:, None]
        self._squares = np.add.reduceat(joined**2, starts, dtype=np.float64) / sizes[:, None]

    def points(self, observation: str, bags: Sequence[Rows]) -> Numbers:
        """Return one point for each bag of recordings. A long observation also has the windows' spread."""
        if observation != "long":
            return (self._picked if observation == "window" else self._means)[[bag[0] for bag in bags]]
        means = self.means(bags)
        squares = _bag_means(self._squares, bags)
        return np.hstack([means, np.sqrt((squares - means**2).clip(min=0))])

    def means(self, bags: Sequence[Rows]) -> Numbers:
        """Return the mean over each bag's recordings."""
        return _bag_means(self._means, bags)


def _bag_means(values: Numbers, bags: Sequence[Rows]) -> Numbers:
    sizes, rows = np.array([len(bag) for bag in bags]), np.concatenate(bags)
    members = csr_array((np.ones(len(rows)), rows, np.append(0, sizes.cumsum())), (len(bags), len(values)))
    return members @ values / sizes[:, None]


def first_rows(bags: Sequence[Rows]) -> Rows:
    """Return a recording of each bag, by which to look up its person."""
    return np.array([bag[0] for bag in bags], np.int64)


def bags_to_learn_from(metadata: Metadata, rows: Rows, observation: str) -> list[Rows]:
    """Return single recordings or, for a long observation, random halves of each person's."""
    rng = np.random.default_rng(0)
    if observation == "long":
        people = metadata.by_person(rows)
        # Where most people have one recording, further draws would only repeat it.
        draws = _HALVES_A_PERSON if np.median(list(map(len, people))) > 1 else 1
        bags = [rng.permutation(clips)[: -(-len(clips) // 2)] for clips in people for _ in range(draws)]
    else:
        bags = list(rows[:, None])
    return [bags[index] for index in np.sort(rng.permutation(len(bags))[:_MOST_TO_LEARN_FROM])]


def bags_to_test(metadata: Metadata, rows: Rows, observation: str) -> list[Rows]:
    """Return single recordings or, for a long observation, all of each person's."""
    return metadata.by_person(rows) if observation == "long" else list(rows[:, None])


def bags_apart(metadata: Metadata, rows: Rows, observation: str, most: int) -> list[Rows]:
    """Return from two to ``most`` bags a person, which share no recording."""
    rng, bags = np.random.default_rng(0), []
    for clips in metadata.by_person(rows):
        if len(clips) > 1:
            parts = min(len(clips), _PARTS_A_PERSON) if observation == "long" else len(clips)
            bags += np.array_split(rng.permutation(clips), parts)[:most]
    return bags


GRID_CELLS = 11  # along each side
_REACH = 2.5  # deviations of the first principal component, to each side


def pca_grid(view: View, metadata: Metadata, rows: Rows, labels: Numbers) -> list[dict[str, Any]]:
    """Return the cells, over two principal components, that enough different people fall in.

    Both axes have one scale, so a code with one live value is a line. Each person counts once in a cell.
    """
    points = np.pad(view.points("clip", list(rows[:, None])), ((0, 0), (0, 1)))
    if len(rows) < FEWEST_PEOPLE or not np.ptp(points, axis=0).any():
        return []
    placed = PCA(2, svd_solver="full").fit_transform(points)
    places = (
        ((placed / placed[:, 0].std() / _REACH + 1) / 2 * GRID_CELLS).astype(np.int64).clip(0, GRID_CELLS - 1)
    )
    female = np.where(metadata.attributes["sex"] == "", np.nan, metadata.attributes["sex"] == "female")
    cells = []
    for x, y in np.unique(places, axis=0).tolist():
        in_cell = rows[(places == (x, y)).all(axis=1)]
        if (people := metadata.people(in_cell)) >= FEWEST_PEOPLE:
            shades = {
                "label": _mean(labels, metadata, in_cell),
                "female": _mean(female, metadata, in_cell),
            }
            cells.append({"x": x, "y": y, "people": people, **shades})
    return cells


def _mean(values: Numbers, metadata: Metadata, rows: Rows) -> float | None:
    people = metadata.by_person(rows[np.isfinite(values[rows])])
    enough = len(people) >= FEWEST_PEOPLE
    return round(float(np.mean([values[person].mean() for person in people])), 1) if enough else None
