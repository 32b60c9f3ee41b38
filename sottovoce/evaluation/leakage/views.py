"""What an attacker gets to see, for how long, and whom it learns from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sottovoce.evaluation.metrics import Numbers
from sottovoce.evaluation.roster import Roster, Rows

OBSERVATIONS = ("window", "clip", "long")  # one window, one recording, many recordings of one person

_MOST_TO_LEARN_FROM = 4000
_HALVES_A_PERSON = 8
_PARTS_A_PERSON = 4


@dataclass(frozen=True, eq=False)
class Split:
    """The recordings that an attacker learns from, and those of other people on which it is tried."""

    known: Rows
    unseen: Rows


def crossed(roster: Roster, rows: Rows, parts: int) -> list[Split]:
    """Deal people into parts, evenly by sex and age, and let each part be unseen in turn."""
    people = roster.by_person(rows)
    shuffled = [people[index] for index in np.random.default_rng(0).permutation(len(people))]
    dealt = sorted(shuffled, key=lambda own: (roster.sex[own[0]], roster.age[own[0]]))
    each = [np.sort(np.concatenate(dealt[part::parts])) for part in range(min(parts, len(dealt)))]
    return [Split(np.setdiff1d(rows, unseen), unseen) for unseen in each]


class View:
    """Some numbers for each window of each recording in a roster. Columns that never vary are dropped."""

    def __init__(self, windows: Sequence[np.ndarray]) -> None:
        sizes = np.array([len(own) for own in windows])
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
        squares = np.array([self._squares[bag].mean(axis=0) for bag in bags])
        return np.hstack([means, np.sqrt((squares - means**2).clip(min=0))])

    def means(self, bags: Sequence[Rows]) -> Numbers:
        """Return the mean over each bag's recordings."""
        return np.array([self._means[bag].mean(axis=0) for bag in bags])


def first_rows(bags: Sequence[Rows]) -> Rows:
    """Return a recording of each bag, by which to look up its person."""
    return np.array([bag[0] for bag in bags], np.int64)


def bags_to_learn_from(roster: Roster, rows: Rows, observation: str) -> list[Rows]:
    """Return single recordings or, for a long observation, random halves of each person's."""
    rng = np.random.default_rng(0)
    if observation == "long":
        people = roster.by_person(rows)
        bags = [rng.permutation(own)[: -(-len(own) // 2)] for own in people for _ in range(_HALVES_A_PERSON)]
    else:
        bags = list(rows[:, None])
    return [bags[index] for index in np.sort(rng.permutation(len(bags))[:_MOST_TO_LEARN_FROM])]


def bags_to_judge(roster: Roster, rows: Rows, observation: str) -> list[Rows]:
    """Return single recordings or, for a long observation, all of each person's."""
    return roster.by_person(rows) if observation == "long" else list(rows[:, None])


def bags_apart(roster: Roster, rows: Rows, observation: str, most: int) -> list[Rows]:
    """Return from two to ``most`` bags a person, which share no recording."""
    rng, bags = np.random.default_rng(0), []
    for own in roster.by_person(rows):
        if len(own) > 1:
            parts = min(len(own), _PARTS_A_PERSON) if observation == "long" else len(own)
            bags += np.array_split(rng.permutation(own), parts)[:most]
    return bags
