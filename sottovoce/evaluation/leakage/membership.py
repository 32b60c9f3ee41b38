"""Telling who was in the training data, from a model's outputs and the true labels.

Members are compared only with non-members who are like them, and the test shuffles membership among such
people. A result near chance proves nothing: the guarantee comes from DP, and ``sottovoce audit`` tests it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sottovoce.evaluation.dataset import Outputs
from sottovoce.evaluation.estimates import (
    DRAWS,
    FALSE_ALARM_RATE,
    Estimate,
    require_people,
    resamplings,
    strongest,
)
from sottovoce.evaluation.leakage.matching import covariates_of, label_groups, matched_blocks
from sottovoce.evaluation.leakage.views import OBSERVATIONS, View, bags_to_test, first_rows
from sottovoce.evaluation.metadata import Metadata, Rows, Split
from sottovoce.evaluation.metrics import Numbers, mid_ranks, shares_of

_PARTS = 3
_RIDGE_PENALTY = 0.1  # for each person, on values of unit variance
_CELLS_AT_ONCE = 2_000_000


class MembershipAttack:
    """The split's known people trained the model, and its unseen people did not."""

    def __init__(self, metadata: Metadata, split: Split, tasks: list[str]) -> None:
        members = metadata.labelled(split.known, tasks)
        others = metadata.labelled(split.unseen, tasks)
        require_people(metadata.people(members), "labelled people who trained the model")
        require_people(metadata.people(others), "labelled people who did not train the model")
        is_member = np.isin(np.arange(len(metadata.person)), members)
        blocks = matched_blocks(metadata, np.concatenate([members, others]), tasks)
        blocks = [block for block in blocks if is_member[block].any() and not is_member[block].all()]
        rows = np.concatenate([np.zeros(0, np.int64), *blocks])
        for side in (is_member[rows], ~is_member[rows]):
            require_people(
                metadata.people(rows[side]), "members or non-members who match in label and attributes"
            )

        self._metadata = metadata
        self._tasks = tasks
        self._rows = rows
        self._label_group = label_groups(metadata, tasks)
        # People are numbered from 0, a block at a time.
        people = [own for block in blocks for own in metadata.by_person(block)]
        self._person = np.zeros(len(metadata.person), np.int64)
        for number, own in enumerate(people):
            self._person[own] = number
        self._block = np.repeat(np.arange(len(blocks)), [metadata.people(block) for block in blocks])
        self._covariates = covariates_of(metadata, people, tasks)
        self._memberships = _with_shuffles(is_member[first_rows(people)], self._block)
        self.facts = {"metric": "auc", "chance": 0.5, "people": len(people)}

    def run(
        self, view: View | None, model: Outputs | None = None, start: Outputs | None = None
    ) -> dict[str, dict[str, Any]]:
        """Return the finding for each observation.

        The attackers are a linear classifier on ``view`` that is told about the other people, the model's
        error, and how far that error has fallen from the ``start``.
        """
        errors, before = (outputs and self._errors(outputs) for outputs in (model, start))
        findings, by_chance = {}, []
        for observation in OBSERVATIONS:
            bags = bags_to_test(self._metadata, self._rows, observation)
            scores = {}
            if errors:
                scores["error"] = -errors.points(observation, bags)[:, 0]
            if errors and before:
                scores["fall in error"] = before.points(observation, bags)[:, 0] + scores["error"]
            trials = self._trials(first_rows(bags), by_label=observation != "long")
            shuffled = [trials.auc(values, self._memberships[1:]) for values in scores.values()]
            if view:
                points = np.column_stack([view.points(observation, bags), *scores.values()])
                points = trials.unexplained(points, self._covariates[trials.person])
                scores["linear"], learnt_by_chance = _linear_attack(trials, points, self._memberships)
                shuffled.append(learnt_by_chance)
            member = self._memberships[0]
            findings[observation] = strongest({n: trials.estimate(v, member) for n, v in scores.items()})
            by_chance.append(np.max(shuffled, axis=0))
        for finding, luck in zip(findings.values(), _luck(np.array(by_chance)), strict=True):
            finding |= {"luck": luck, "found": finding["figure"].value > luck + 1e-9}
        return findings

    def _errors(self, outputs: Outputs) -> View:
        """Each window's squared error, added over the tasks that its recording has a label for."""
        each = []
        for name in (name for name in self._tasks if name in outputs.window_scores):
            task, scores = self._metadata.tasks[name], outputs.window_scores[name]
            sizes = np.array([len(windows) for windows in scores])
            truth = np.repeat(shares_of(task, self._metadata.labels[name]), sizes, axis=0)
            shares = task.share(np.concatenate(scores)).reshape(len(truth), -1)
            each.append(
                (np.nan_to_num(shares - truth.reshape(len(truth), -1)) ** 2).sum(axis=1, keepdims=True)
            )
        return View(np.split(np.sum(each, axis=0), sizes.cumsum()[:-1]))

    def _trials(self, rows: Rows, *, by_label: bool) -> "_Trials":
        """Return the observations that start at these rows. Single recordings are matched on label too."""
        person = self._person[rows]
        keys = np.column_stack([self._block[person], self._label_group[rows] * by_label])
        stratum = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
        strata = np.split(np.argsort(stratum, kind="stable"), np.bincount(stratum).cumsum()[:-1])
        return _Trials(person, self._block[person], 1 / np.bincount(person)[person], strata)


@dataclass(frozen=True, eq=False)
class _Trials:
    """Observations of people, in strata within which they are compared."""

    person: Rows
    block: Rows
    weight: Numbers  # each person's add up to 1
    strata: list[Rows]

    def auc(self, scores: Numbers, memberships: Numbers) -> Numbers:
        """Return the matched AUC under each row of (rows, people) memberships.

        ``scores`` has one for each observation, or a row of them for each row of memberships.
        """
        return self._auc(np.atleast_2d(scores), np.ones((1, memberships.shape[1])), memberships)

    def estimate(self, scores: Numbers, member: Numbers) -> Estimate:
        """Return the matched AUC under each resampling of the people."""
        return Estimate(self._auc(scores[None], resamplings(len(member)), member[None]))

    def centred(self, values: Numbers) -> Numbers:
        """Return (observations, columns) values less the mean of their stratum."""
        centred = np.empty(values.shape)
        for rows in self.strata:
            centred[rows] = values[rows] - np.average(values[rows], axis=0, weights=self.weight[rows])
        return centred

    def unexplained(self, values: Numbers, covariates: Numbers) -> Numbers:
        """Return centred values, less what a line in the covariates explains. No match is ever exact."""
        values, covariates = self.centred(values), self.centred(covariates)
        return values - covariates @ np.linalg.lstsq(covariates, values, rcond=1e-6)[0]

    def _auc(self, scores: Numbers, counts: Numbers, memberships: Numbers) -> Numbers:
        """Average the strata's AUCs with van Elteren's weights. An argument has one row, or one a draw."""
        excess, pairs = np.zeros(1), np.zeros(1)
        for rows in self.strata:
            weights = counts[:, self.person[rows]] * self.weight[rows]
            inside = weights * memberships[:, self.person[rows]]
            total = weights.sum(axis=1).clip(min=1e-12)
            members = inside.sum(axis=1)
            rank_sum = (inside * _ranks(scores[:, rows], weights)).sum(axis=1)
            excess = excess + rank_sum / total - members / 2
            pairs = pairs + members * (total - members) / total
        return 0.5 + excess / pairs.clip(min=1e-6)


def _ranks(scores: Numbers, weights: Numbers) -> Numbers:
    """Return the weight below each score plus half of that tied with it. One of the two has a single row."""
    if len(scores) == 1:
        return mid_ranks(scores[0], weights)
    order = np.argsort(scores, axis=1)
    ordered = np.take_along_axis(scores, order, axis=1)
    ends = weights[0][order].cumsum(axis=1)
    starts = ends - weights[0][order]
    is_new = np.diff(ordered, axis=1, prepend=-np.inf, append=np.inf) > 0
    below = np.maximum.accumulate(np.where(is_new[:, :-1], starts, 0), axis=1)
    through = np.minimum.accumulate(np.where(is_new[:, 1:], ends, np.inf)[:, ::-1], axis=1)[:, ::-1]
    ranks = np.empty(scores.shape)
    np.put_along_axis(ranks, order, (below + through) / 2, axis=1)
    return ranks


def _with_shuffles(member: np.ndarray, block: Rows) -> Numbers:
    """Return (1 + DRAWS, people): who is a member, and then the same shuffled within each block."""
    rng = np.random.default_rng(0)
    order = np.argsort(block + rng.random((DRAWS, len(block))), axis=1)
    return np.vstack([member, member[order]]).astype(np.float64)


def _linear_attack(trials: _Trials, points: Numbers, memberships: Numbers) -> tuple[Numbers, Numbers]:
    """Return a ridge classifier's out-of-fold scores, and the AUC that it reaches on each shuffle.

    The classifier learns again from every shuffle. Shuffling against fixed scores would understate luck,
    because each fold's scores depend on the other folds' membership.
    """
    points = points / (points.std(axis=0) + 1e-6)
    part = trials.block % _PARTS  # a block stays whole, since centring ties its people together
    projections = [_ridge(points, trials.weight * (part != index)) for index in range(_PARTS)]

    def scores(some: Numbers) -> Numbers:
        targets = trials.centred(some[:, trials.person].T)
        found = np.empty(targets.shape)
        for index, projection in enumerate(projections):
            found[part == index] = points[part == index] @ (projection @ targets)
        return found.T.round(9)

    shuffles = memberships[1:]
    batches = np.array_split(shuffles, min(DRAWS, 1 + DRAWS * len(points) // _CELLS_AT_ONCE))
    return scores(memberships[:1])[0], np.concatenate([trials.auc(scores(some), some) for some in batches])


def _ridge(points: Numbers, weights: Numbers) -> Numbers:
    """Return the matrix that turns targets into the coefficients of a weighted ridge regression."""
    weighted = points.T * weights
    penalty = _RIDGE_PENALTY * max(weights.sum(), 1) * np.eye(points.shape[1])
    return np.linalg.solve(weighted @ points + penalty, weighted).astype(np.float64)


def _luck(by_chance: Numbers) -> list[float]:
    """Return a threshold for each observation, given (observations, DRAWS) figures on shuffled membership.

    Chance passes any of the thresholds at the false-alarm rate, so the rate holds for the attack as a whole.
    """
    mean = by_chance.mean(axis=1)
    spread = by_chance.std(axis=1) + 1e-9
    highest = ((by_chance.T - mean) / spread).max(axis=1)
    return (mean + spread * np.quantile(highest, 1 - FALSE_ALARM_RATE, method="higher")).clip(max=1).tolist()
