"""Guessing a speaker's sex, age band, or any attribute that a study declares."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sottovoce.evaluation.estimates import (
    FALSE_ALARM_RATE,
    Estimate,
    NotMeasurableError,
    permutation_test,
    resamplings,
    shuffles,
)
from sottovoce.evaluation.leakage.views import (
    OBSERVATIONS,
    View,
    bags_to_learn_from,
    bags_to_test,
    first_rows,
)
from sottovoce.evaluation.metadata import Metadata, Rows, Split
from sottovoce.evaluation.metrics import Numbers

_FEWEST_IN_A_CLASS = 2  # people, on each side
_WIDEST_CODE = 72  # anything wider is there for comparison, and gets quicker trees


class AttributeAttack:
    """Tries every attacker on a view, and reports the strongest by balanced accuracy.

    The strongest is picked on the unseen people, which errs towards finding a leak. ``luck`` says how far.
    """

    def __init__(self, metadata: Metadata, attribute: str, splits: Sequence[Split]) -> None:
        groups = metadata.attributes[attribute]
        unseen = np.concatenate([split.unseen for split in splits])
        if not (groups[unseen] != "").any():
            raise NotMeasurableError(f"the corpus gives no {attribute} for the people tested")
        sides = [unseen, *(split.known for split in splits)]
        classes = [
            group
            for group in np.unique(groups[groups != ""]).tolist()
            if all(metadata.people(rows[groups[rows] == group]) >= _FEWEST_IN_A_CLASS for rows in sides)
        ]
        if len(classes) < 2:
            raise NotMeasurableError(
                f"it takes two {attribute} groups, each with {_FEWEST_IN_A_CLASS} people to learn from and "
                f"{_FEWEST_IN_A_CLASS} to test"
            )
        self._metadata, self._classes = metadata, len(classes)
        self._truth: Rows = np.array([classes.index(group) if group in classes else -1 for group in groups])
        kept = [Split(*(rows[self._truth[rows] >= 0] for rows in (s.known, s.unseen))) for s in splits]
        self._splits = [split for split in kept if len(split.unseen)]
        tested = [metadata.people(unseen[self._truth[unseen] == index]) for index in range(len(classes))]
        if _orderings(tested) < 1 / FALSE_ALARM_RATE:
            raise NotMeasurableError("so few people were tested that even a perfect attacker could be lucky")
        self.facts = {
            "metric": "balanced_accuracy",
            "chance": 1 / len(classes),
            "classes": classes,
            "people": metadata.people(unseen[self._truth[unseen] >= 0]),
        }

    def run(
        self, view: View, *, transformer: bool = False, observations: Sequence[str] = OBSERVATIONS
    ) -> dict[str, dict[str, Any]]:
        """Return the finding for each observation."""
        guesses = [self._guess(view, split, transformer, observations) for split in self._splits]
        findings = {}
        for observation in observations:
            bags = [bag for s in self._splits for bag in bags_to_test(self._metadata, s.unseen, observation)]
            each = [guess[observation] for guess in guesses]
            joined = {name: np.concatenate([guess[name] for guess in each]) for name in each[0]}
            findings[observation] = self._finding(first_rows(bags), joined)
        return findings

    def _guess(
        self, view: View, split: Split, transformer: bool, observations: Sequence[str]
    ) -> dict[str, dict[str, Numbers]]:
        """Return each attacker's probabilities, by observation."""
        guesses: dict[str, dict[str, Numbers]] = defaultdict(dict)
        needed = dict.fromkeys([*observations, "clip"])  # a long observation also pools the clips' guesses
        tested = {name: bags_to_test(self._metadata, split.unseen, name) for name in needed}
        for observation, bags in tested.items():
            taught = bags_to_learn_from(self._metadata, split.known, observation)
            points, truth = view.points(observation, taught), self._truth[first_rows(taught)]
            tried = view.points(observation, bags)
            guesses[observation]["logistic"] = fit_quietly(logistic(), points, truth).predict_proba(tried)
            guesses[observation]["boosted trees"] = _by_trees(points, truth, tried)
        if transformer:
            from sottovoce.evaluation.leakage.transformer import TransformerAttacker  # it needs torch

            trained = TransformerAttacker(view, self._metadata, split.known, self._truth)
            for observation, bags in tested.items():
                guesses[observation]["Transformer"] = trained.guess(observation, bags)
        places = self._metadata.take(split.unseen).by_person(np.arange(len(split.unseen)))
        for name, each in guesses["clip"].items():
            evidence = np.array([np.log(each[clips] + 1e-9).mean(axis=0) for clips in places])
            guesses["long"][f"{name}, pooled over clips"] = softmax(evidence, axis=1)
        return guesses

    def _finding(self, rows: Rows, guesses: dict[str, Numbers]) -> dict[str, Any]:
        truth = self._truth[rows]
        _, first, person = np.unique(self._metadata.person[rows], return_index=True, return_inverse=True)
        weights, labels, permuted = resamplings(len(first)), truth[first], shuffles(truth[first])
        estimates, shuffled = {}, []
        for name, each in guesses.items():
            counts = np.zeros((len(first), self._classes))
            np.add.at(counts, (person, each.argmax(axis=1)), 1)
            estimates[name] = Estimate(_balanced_accuracy(counts, labels, weights))
            shuffled.append(_balanced_accuracy(counts, permuted, np.ones(permuted.shape)))
        auc = max(float(roc_auc_score(np.eye(self._classes)[truth], each)) for each in guesses.values())
        return permutation_test(estimates, shuffled) | {"auc": auc}


def _orderings(class_sizes: Sequence[int]) -> int:
    """Return in how many ways people can be put in classes of these sizes."""
    return math.factorial(sum(class_sizes)) // math.prod(map(math.factorial, class_sizes))


def logistic() -> Any:
    """Return a logistic attacker that gives each class the same weight."""
    return make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=200))


def fit_quietly(attacker: Any, *data: np.ndarray, **options: Any) -> Any:
    """Fit a scikit-learn model. One that stops a little short of converging is as good for ranking."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return attacker.fit(*data, **options)


def _by_trees(points: Numbers, truth: Rows, tried: Numbers) -> Numbers:
    """The classes are evened out afterwards, since trees with weights take many times as long to fit."""
    quicker = {"max_iter": 25, "learning_rate": 0.3, "max_bins": 32} if points.shape[1] > _WIDEST_CODE else {}
    trees = HistGradientBoostingClassifier(max_depth=3, random_state=0)
    trees.set_params(min_samples_leaf=min(20, 1 + len(points) // 10), **quicker).fit(points, truth)
    odds = trees.predict_proba(tried) / np.bincount(truth)
    return odds / odds.sum(axis=1, keepdims=True)


@np.errstate(divide="ignore", invalid="ignore")
def _balanced_accuracy(counts: Numbers, truth: Rows, weights: Numbers) -> Numbers:
    """``counts`` says how often each person was taken for each class."""
    members = [weights * (truth == index) for index in range(counts.shape[1])]
    return np.mean(
        [member @ counts[:, i] / (member @ counts.sum(axis=1)) for i, member in enumerate(members)], axis=0
    )
