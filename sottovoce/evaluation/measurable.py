"""The one rule for whether a task's figure is measurable.

A figure that fails it is null before it is stored, so the page, the terminal, the JSON and the API cannot
disagree. A figure needs all of these:

- Four people were tested.
- Each class that the figure rests on has four of them.
- It has an interval.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sottovoce.evaluation.estimates import FEWEST_PEOPLE, Estimate

_OF_NO_CLASS = {  # by kind of task, the figures that do not rest on having people in any one class
    "binary": {"brier", "rmse", "calibration_error"},
    "score": {"spearman", "rmse", "calibration_error"},
    "classes": {"brier", "calibration_error"},
}
_OF_ONE_CLASS = {"specificity": (0, "negative"), "sensitivity": (1, "positive")}
_WITHOUT_A_VALUE = {
    "spearman": "the labels or the scores are nearly all alike",
    "ppv": "too few scores are above the threshold",
    "npv": "too few scores are below the threshold",
    "calibration_slope": "the scores are all alike, or they separate the classes completely",
}


@dataclass(frozen=True)
class Sample:
    """How many people some figures rest on."""

    kind: str  # of task
    people: int
    people_by_class: Mapping[int, int]  # 1 is positive and 0 negative, unless the task declares classes

    @property
    def rarer_class(self) -> int:
        """How many people have a case in the smaller of the two largest classes."""
        return sorted([0, 0, *self.people_by_class.values()])[-2]

    def shortfall(self, figure: str) -> str | None:
        """Say why these people are too few for a figure, if they are."""
        if self.people < FEWEST_PEOPLE:
            return f"fewer than {FEWEST_PEOPLE} people were tested"
        if figure in _OF_NO_CLASS[self.kind]:
            return None
        if figure in _OF_ONE_CLASS:
            index, name = _OF_ONE_CLASS[figure]
            too_few = self.people_by_class.get(index, 0) < FEWEST_PEOPLE
            return f"fewer than {FEWEST_PEOPLE} people are {name}" if too_few else None
        if not self.rarer_class:
            return "the labels are all in one class"
        if self.rarer_class < FEWEST_PEOPLE:
            return f"one class has fewer than {FEWEST_PEOPLE} people"
        return None

    def reason(self, figure: str, estimate: Estimate) -> str | None:
        """Say why a figure is not measurable, if it is not."""
        if shortfall := self.shortfall(figure):
            return shortfall
        if estimate.interval is None:
            return _WITHOUT_A_VALUE.get(figure, "there are too few people for an interval")
        return None

    def measured(self, figure: str, estimate: Estimate) -> Estimate:
        """Return the estimate or, if it is not measurable, one with no value."""
        return Estimate(np.full(len(estimate.values), np.nan)) if self.reason(figure, estimate) else estimate
