"""One task's results within groups of people, and among people who are alike in a possible confound."""

from typing import Any

import numpy as np

from sottovoce.evaluation.bootstrap import Bootstrap, shown
from sottovoce.evaluation.estimates import FEWEST_PEOPLE
from sottovoce.evaluation.metadata import AGE_BANDS, Metadata, Rows, Strings
from sottovoce.evaluation.metrics import HEADLINE, PRIMARY, Numbers, class_of

YEARS_ALIKE = 5  # the width of a stratum of age
_MOST_GROUPS = 40


class Subgroups:
    """The model's ``scores`` and ``thresholds`` for each recording of ``metadata``."""

    def __init__(self, task: str, metadata: Metadata, scores: Numbers, thresholds: Numbers) -> None:
        self._task = task
        self._metadata = metadata
        self._scores = scores
        self._thresholds = thresholds
        self._labelled = np.flatnonzero(np.isfinite(metadata.labels[task]))

    def results(self) -> dict[str, dict[str, Any]]:
        """Return the cells of each grouping, or why it has none."""
        metadata = self._metadata
        usual = {"site": metadata.site, **metadata.attributes, "visit": metadata.visit}
        found = {by: self._usual(by, groups) for by, groups in usual.items()}
        return found | {by: self._requested(by, groups) for by, groups in metadata.report_by.items()}

    def _members(self, by: str, groups: Strings) -> dict[str, Rows]:
        own = groups[self._labelled]
        names = set(own.tolist()) - {""}
        ordered = sorted(names, key=AGE_BANDS.index if by == "age" and names <= set(AGE_BANDS) else None)
        return {name: self._labelled[own == name] for name in ordered}

    def _usual(self, by: str, groups: Strings) -> dict[str, Any]:
        members = self._members(by, groups)
        if not members:
            missing = "visits in a known order" if by == "visit" else by
            return {"not_measurable": f"the corpus gives no {missing} for the people tested"}
        faults = {name: self._fault(rows) for name, rows in members.items()}
        measured = [name for name in members if not faults[name]]
        left_out = self._labelled[~np.isin(groups[self._labelled], measured)]
        # Subtracting the groups that are shown from the whole would give the figures of those who are left.
        if measured and len(left_out) and self._fault(left_out):
            covering = min(measured, key=lambda name: len(members[name]))
            faults[covering] = "showing it would give away the figures of a smaller group"
        cells = [
            {"name": name} | ({"not_measurable": fault} if fault else self._cell(members[name]))
            for name, fault in faults.items()
        ]
        return {"cells": cells}

    def _requested(self, by: str, groups: Strings) -> dict[str, Any]:
        """A column such as diagnosis has groups of one class each, so each is also set against the other."""
        members = self._members(by, groups)
        people = {name: self._metadata.people(rows) for name, rows in members.items()}
        largest = sorted(members, key=lambda name: -people[name])[:_MOST_GROUPS]
        measured = [name for name in largest if people[name] >= FEWEST_PEOPLE]
        if not measured:
            return {"not_measurable": f"no value of {by} has {FEWEST_PEOPLE} of the people tested"}
        rows = {name: members[name] for name in measured}
        others = self._labelled[~np.isin(groups[self._labelled], [*measured, ""])]
        if self._metadata.people(others) >= FEWEST_PEOPLE:
            rows[f"{len(members) - len(measured)} rarer values"] = others
        cells = [{"name": name} | self._cell(own) | self._against_others(own) for name, own in rows.items()]
        return {"cells": cells, "requested": True}

    def _bootstrap(self, rows: Rows) -> Bootstrap:
        return Bootstrap(self._task, self._metadata.take(rows))

    def _cell(self, rows: Rows) -> dict[str, Any]:
        bootstrap = self._bootstrap(rows)
        keys = (*HEADLINE[bootstrap.task.kind], "sensitivity", "specificity")
        estimates = bootstrap.estimates(self._scores[rows], self._thresholds[rows])
        return {"people": bootstrap.cases.people, "figures": shown(estimates, keys)}

    def _against_others(self, rows: Rows) -> dict[str, Any]:
        """Return the AUC of a group whose cases are all of one class, against everyone of the other."""
        task = self._metadata.tasks[self._task]
        labels = self._metadata.labels[self._task]
        own_classes = np.unique(class_of(task, labels[rows]))
        if task.kind == "classes" or len(own_classes) > 1:
            return {}
        both = np.union1d(rows, self._labelled[class_of(task, labels[self._labelled]) != own_classes[0]])
        return {"auc_against_others": self._bootstrap(both).estimates(self._scores[both])["auc"].as_json()}

    def _fault(self, rows: Rows) -> str | None:
        """Say why a group's figures may not be shown."""
        sample = self._bootstrap(rows).sample
        if shortfall := sample.shortfall(PRIMARY[sample.kind]):
            return shortfall
        if sample.rarer_class < 2:  # they would be one person's, or tell everyone's label
            return "one class has fewer than 2 people"
        return None


def strata_of(metadata: Metadata) -> dict[str, Strings]:
    """Return, for each possible confound that varies, the stratum of each recording."""
    bands = [str(years // YEARS_ALIKE) if np.isfinite(years) else "" for years in metadata.years.tolist()]
    strata = {**metadata.attributes, "age": np.array(bands), "site": metadata.site}
    return {name: own for name, own in strata.items() if len(set(own.tolist()) - {""}) > 1}
