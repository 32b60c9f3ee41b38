"""Telling who was in the training data, from a model's outputs and the true labels.

A result near chance proves nothing: the guarantee comes from DP, and ``sottovoce audit`` tests it.
"""

from typing import Any

import numpy as np

from sottovoce.evaluation.dataset import Outputs
from sottovoce.evaluation.estimates import Estimate, permutation_test, require_people, resamplings, shuffles
from sottovoce.evaluation.leakage.attributes import fit_quietly, logistic
from sottovoce.evaluation.leakage.views import OBSERVATIONS, View, bags_to_test, first_rows
from sottovoce.evaluation.metadata import Metadata, Rows, Split
from sottovoce.evaluation.metrics import Numbers, shares_of

_PARTS = 3


class MembershipAttack:
    """The split's known people trained the model, and its unseen people did not."""

    def __init__(self, metadata: Metadata, split: Split, tasks: list[str]) -> None:
        members, others = (metadata.labelled(rows, tasks) for rows in (split.known, split.unseen))
        require_people(metadata.people(members), "labelled people who trained the model")
        require_people(metadata.people(others), "labelled people who did not train the model")
        self._metadata, self._tasks, self._rows = metadata, tasks, np.concatenate([members, others])
        self._member = np.isin(np.arange(len(metadata.person)), members)
        self.facts = {"metric": "auc", "chance": 0.5, "people": metadata.people(self._rows)}

    def run(
        self, view: View | None, model: Outputs | None = None, start: Outputs | None = None
    ) -> dict[str, dict[str, Any]]:
        """Return the finding for each observation.

        The attackers are a classifier on ``view`` that is told about the other people, the model's error,
        and how far that error has fallen from the ``start``.
        """
        errors, before = (outputs and self._errors(outputs) for outputs in (model, start))
        findings = {}
        for observation in OBSERVATIONS:
            bags, scores = bags_to_test(self._metadata, self._rows, observation), {}
            if errors:
                scores["error"] = -errors.points(observation, bags)[:, 0]
            if errors and before:
                scores["fall in error"] = before.points(observation, bags)[:, 0] + scores["error"]
            if view:
                points = np.column_stack([view.points(observation, bags), *scores.values()])
                scores["logistic"] = self._learnt(points, first_rows(bags))
            findings[observation] = self._finding(first_rows(bags), scores)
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

    def _learnt(self, points: Numbers, rows: Rows) -> Numbers:
        member, person, scores = self._member[rows], self._metadata.person[rows], np.zeros(len(rows))
        part = np.zeros(len(rows), np.int64)
        for side in (member, ~member):
            part[side] = np.unique(person[side], return_inverse=True)[1] % _PARTS
        for tried in (part == index for index in range(_PARTS)):
            scores[tried] = fit_quietly(logistic(), points[~tried], member[~tried]).decision_function(
                points[tried]
            )
        return scores

    def _finding(self, rows: Rows, scores: dict[str, Numbers]) -> dict[str, Any]:
        _, first, person = np.unique(self._metadata.person[rows], return_index=True, return_inverse=True)
        member, sizes = self._member[rows][first], np.bincount(person)
        weights, permuted = resamplings(len(first)), shuffles(member)
        estimates, shuffled = {}, []
        for name, values in scores.items():
            wins = _wins(values, person)
            estimates[name] = Estimate(_auc(wins, sizes, weights * member, weights * ~member))
            shuffled.append(_auc(wins, sizes, permuted * 1.0, ~permuted * 1.0))
        return permutation_test(estimates, shuffled)


def _wins(values: Numbers, person: Rows) -> Numbers:
    """Return (people, people): in how many pairs of their observations the first outscores the second."""
    _, place = np.unique(values, return_inverse=True)
    tied = (np.bincount(place[person == other], minlength=len(values)) for other in range(person.max() + 1))
    return np.array(
        [np.bincount(person, (counts.cumsum() - counts / 2)[place]) for counts in tied], np.float64
    ).T


@np.errstate(divide="ignore", invalid="ignore")
def _auc(wins: Numbers, sizes: Rows, members: Numbers, others: Numbers) -> Numbers:
    first, second = members.any(axis=0), others.any(axis=0)  # resampling leaves each on their own side
    won = (members[:, first] @ wins[np.ix_(first, second)]) * others[:, second]
    return won.sum(axis=1) / ((members @ sizes) * (others @ sizes))
