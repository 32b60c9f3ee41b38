"""The tables of private evaluation: what one held-out person adds, and the counts that a sum stands for.

Each table counts people by label and by band of scores. A plain histogram would let the noise of ten bands
add up in every point of the ROC curve. So a person adds a vector of length 1 that overlaps with those of the
neighbouring bands, and the coordinator undoes that afterwards. This is the matrix mechanism (Li, Hay,
Rastogi, Miklau and McGregor, 2010).

The coordinator chooses the ``Design``. No design can weaken the guarantee, since a site clips what each
person adds.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sottovoce.evaluation.calibration import PersonCases, ScoreDistribution
from sottovoce.evaluation.metadata import AGE_BANDS, SEXES
from sottovoce.tasks import Classes, Numbers, Task, logit, sigmoid

BANDS = 10  # the threshold lies between the fifth and the sixth
SUBGROUPS = {"sex": SEXES, "age": AGE_BANDS}  # each table has one more level, for unknown
TABLES = ("all", *SUBGROUPS, "confusion")

_OVERLAP = 0.72  # of neighbouring bands; it gave the least error in AUC, for AUCs from 0.7 to 0.95
_HELD_OUT_TO_TRAINING = 0.25  # at a site with the default holdout
_PEOPLE_FOR_SUBGROUPS = 50  # in the rarer class, for each unit of noise
_PLAIN_EDGES = np.array([-2.5, -1.5, -0.8, -0.3, 0, 0.3, 0.8, 1.5, 2.5])  # logits, from the threshold


@dataclass(frozen=True, eq=False)
class Design:
    """How one task's held-out people are counted.

    Args:
        edges: The scores between the bands.
        overlap: The inner product of two neighbouring bands' vectors. At 0 a table is a plain histogram.
        shares: Each table's share of the budget, in the order of ``TABLES``.
    """

    edges: Numbers
    overlap: float
    shares: Numbers

    def packed(self) -> Numbers:
        """Return it as it travels to a site."""
        return np.concatenate([self.edges, [self.overlap], self.shares]).astype(np.float32)

    @classmethod
    def unpacked(cls, values: Numbers) -> "Design":
        """Undo ``packed``."""
        values = values.astype(np.float64)
        return cls(edges=values[: BANDS - 1], overlap=float(values[BANDS - 1]), shares=values[BANDS:])

    def share(self, table: str) -> float:
        """Return a table's share of the budget."""
        return float(self.shares[TABLES.index(table)])

    @cached_property
    def encoder(self) -> Numbers:
        """(bands, bands): each band's vector. Together they are a square root of the matrix of overlaps."""
        bands = np.arange(BANDS)
        variances, axes = np.linalg.eigh(self.overlap ** np.abs(bands[:, None] - bands))
        return (axes * np.sqrt(variances)) @ axes.T


def plain_design(task: Task) -> Design:
    """Return the design for a task of which nothing is known."""
    if isinstance(task, Classes):
        guess = logit(1 / len(task.classes))
        return Design(sigmoid(guess + _PLAIN_EDGES), _OVERLAP, np.array([0.5, 0, 0, 0.5]))
    edges = task.from_share(sigmoid(logit(task.share(task.threshold)) + _PLAIN_EDGES))
    return Design(edges, _OVERLAP, np.array([1.0, 0, 0, 0]))


def fitted_design(task: Task, training: ScoreDistribution, noise: float) -> Design:
    """Return a design that suits the training people's scores, given the noise that a table will have.

    The bands are about equally full. Subgroups get a share only where they are large enough to measure.
    """
    design = plain_design(task)
    if not isinstance(task, Classes):
        design = replace(design, edges=band_scores(task, training)[1::2])
    if training.rarer_class * _HELD_OUT_TO_TRAINING >= _PEOPLE_FOR_SUBGROUPS * noise:
        whole, _, _, confusion = design.shares
        design = replace(design, shares=np.array([whole / 3, whole / 3, whole / 3, confusion]))
    return design


def band_scores(task: Task, training: ScoreDistribution) -> Numbers:
    """Return the scores in the middle of each band and between the bands, in rising order."""
    below = training.share_below(task, task.threshold)
    shares = np.interp(np.arange(1, 2 * BANDS), [0, BANDS, 2 * BANDS], [0, below, 1])
    scores = training.quantiles(task, shares)
    scores[BANDS - 1] = task.threshold
    return np.sort(scores)


def table_shapes(task: Task) -> dict[str, tuple[int, ...]]:
    """Return the shape of each of a task's tables."""
    shapes: dict[str, tuple[int, ...]] = {"all": (1, 2, BANDS)}
    for name, levels in SUBGROUPS.items():
        shapes[name] = (len(levels) + 1, 2, BANDS)
    if isinstance(task, Classes):
        shapes["confusion"] = (len(task.classes), len(task.classes))
    return shapes


def person_tables(
    task: Task, design: Design, cases: PersonCases, groups: Mapping[str, str | None]
) -> dict[str, Numbers]:
    """Return what one person adds to each table. ``groups`` gives their sex and their age band."""
    tables = {name: np.zeros(shape) for name, shape in table_shapes(task).items()}
    encoded = _band_counts(task, design, cases) @ design.encoder
    tables["all"][0] = encoded
    for name, levels in SUBGROUPS.items():
        level = levels.index(groups[name]) if groups[name] in levels else len(levels)
        tables[name][level] = encoded
    if isinstance(task, Classes):
        np.add.at(tables["confusion"], (cases.labels.astype(int), cases.scores.argmax(axis=1)), cases.weight)
    return {name: table * np.sqrt(design.share(name)) for name, table in tables.items()}


def weight_of_a_person(task: Task) -> float:
    """Return what a person adds to a table's counts. With classes they are in both rows, at a length of 1."""
    return 2**0.5 if isinstance(task, Classes) else 1.0


def _band_counts(task: Task, design: Design, cases: PersonCases) -> Numbers:
    """Return (2, bands): the negative and the positive cases. Classes are pooled, each against the rest."""
    if isinstance(task, Classes):
        is_positive = cases.labels[:, None] == np.arange(len(task.classes))
        weights = np.where(is_positive, 1, 1 / (len(task.classes) - 1)) * weight_of_a_person(task) / 2
    else:
        is_positive = task.is_positive(cases.labels)[:, None]
        weights = np.ones(is_positive.shape)
    counts = np.zeros((2, BANDS))
    bands = np.searchsorted(design.edges, cases.scores)
    np.add.at(counts, (is_positive.astype(int), bands), weights * cases.weight)
    return counts
