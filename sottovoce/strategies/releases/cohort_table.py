"""The cohort table, over training and held-out people together."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sottovoce.privacy.budget import Group
from sottovoce.protocol.messages import Shapes, SiteCard
from sottovoce.strategies.releases.base import Phase, PrivateRelease, RunState, SiteStep
from sottovoce.study.schema import Study

if TYPE_CHECKING:
    from sottovoce.methods.ensemble import Ensemble
    from sottovoce.methods.site_data import PreparedPerson

_SEX_AND_AGE = 2


@dataclass(frozen=True, kw_only=True, eq=False)
class CohortTable(PrivateRelease):
    """A person adds 1 to each variable: each task's label, sex, age band and each attribute."""

    phase = Phase.BEFORE_TRAINING
    groups = (Group.TRAINING, Group.HELD_OUT)

    @classmethod
    def of_study(cls, study: Study) -> Sequence[Self]:
        """Return the release, if the study gives it a share."""
        share = study.privacy.cohort_table
        return [cls(study=study, name="cohort", label="the cohort table", share=share)] if share else []

    def described(self) -> str:
        """Name the variables."""
        variables = ", ".join(["label", *self.study.attributes, "sex"])
        return f"counts of all people by {variables} and age band"

    def bound(self, tasks: Sequence[str]) -> float:
        """Return the length of a contribution that adds 1 to every variable."""
        return math.sqrt(len(tasks) + _SEX_AND_AGE + len(self.study.attributes))

    def shapes(self, model: "Ensemble", tasks: Sequence[str] | None) -> Shapes:
        """Return every variable. At a site that lacks a task, everyone's label is unknown."""
        return {variable: (len(values),) for variable, values in self._variables(model).items()}

    def contributions(self, step: SiteStep) -> Callable[["PreparedPerson"], Mapping[str, np.ndarray]]:
        """Count each person once in each variable."""
        from sottovoce.evaluation.cohort_table import person_cells

        attributes = self.study.data_spec().attributes
        return lambda person: person_cells(person.participant, step.data.model.task_list, attributes)

    def results(self, model: "Ensemble", state: RunState, sites: Sequence[SiteCard]) -> dict[str, Any]:
        """Return the rows with their intervals, unless the round was lost."""
        from sottovoce.evaluation.cohort_table import noised_rows

        sums = self.kept_sums(state)
        if not sums:
            return {}
        totals = {variable: total for variable, (total, _) in sums.items()}
        _, noise = sums["sex"]
        return {
            "cohort": noised_rows(self._variables(model), totals, noise),
            "cohort_sites": [card.name for card in sites],
        }

    def _variables(self, model: "Ensemble") -> dict[str, tuple[str, ...]]:
        from sottovoce.evaluation.cohort_table import variables_of

        return variables_of(model.task_list, self.study.data_spec().attributes)
