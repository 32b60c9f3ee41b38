"""A histogram of the training people's scores by label, which calibrates each task."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sottovoce.protocol.messages import Arrays, Shapes, SiteCard
from sottovoce.strategies.releases.base import Phase, PrivateRelease, RunState, SiteStep
from sottovoce.study.schema import Study
from sottovoce.study.tasks import TaskSettings

if TYPE_CHECKING:
    from sottovoce.methods.ensemble import Ensemble
    from sottovoce.methods.site_data import PreparedPerson


@dataclass(frozen=True, kw_only=True, eq=False)
class Calibration(PrivateRelease):
    """Platt scaling and an operating point for each task. A person adds at most 1 to each histogram."""

    phase = Phase.CALIBRATION

    @classmethod
    def of_study(cls, study: Study) -> Sequence[Self]:
        """Return the release, if the study gives it a share."""
        share = study.privacy.calibration
        return [cls(study=study, name="calibration", label="the calibration", share=share)] if share else []

    def described(self) -> str:
        """Say whose scores they are, and why."""
        return "a histogram of training people's scores for each task, to calibrate them"

    def bound(self, tasks: Sequence[str]) -> float:
        """Every site uses the model's number of tasks, so that the sums can be masked."""
        return math.sqrt(len(tasks))

    def shapes(self, model: "Ensemble", tasks: Sequence[str] | None) -> Shapes:
        """Return a histogram for each of the site's tasks."""
        from sottovoce.evaluation.calibration import KNOTS

        return {task: (2, len(KNOTS)) for task in model.tasks if tasks is None or task in tasks}

    def inputs(self, model: "Ensemble", state: RunState) -> Arrays:
        """Return every speech member's weights."""
        return model.speech_weights(state.weights, calibrated=False)

    def contributions(self, step: SiteStep) -> Callable[["PreparedPerson"], Mapping[str, np.ndarray]]:
        """Score each person as a device would, with the weights that the request holds."""
        from sottovoce.evaluation.calibration import calibration_counts, person_cases

        scorer = step.data.model.scorer(step.inputs)

        def contribution(person: "PreparedPerson") -> dict[str, np.ndarray]:
            scores = step.data.scores(scorer, person)
            histograms = {}
            for task in scorer.settings.task_list:
                cases = person_cases(task, person.labels(task.name), scores)
                histograms[task.name] = cases.weight * calibration_counts(task, cases.labels, cases.scores)
            return histograms

        return contribution

    def conclude(self, model: "Ensemble", state: RunState, steps_done: int) -> None:
        """Fit each task that has a histogram."""
        from sottovoce.evaluation.calibration import calibration_array, fit_calibration

        sums = self.kept_sums(state)
        for task in model.task_list:
            if task.name in sums:
                target = self.study.tasks.get(task.name, TaskSettings()).target
                state.weights |= calibration_array(task.name, fit_calibration(task, *sums[task.name], target))

    def results(self, model: "Ensemble", state: RunState, sites: Sequence[SiteCard]) -> dict[str, Any]:
        """Name the tasks whose histograms the noise swamped."""
        from sottovoce.evaluation.calibration import with_calibration

        counted = [task for task in model.task_list if task.name in self.kept_sums(state)]
        swamped = [task.name for task in counted if not with_calibration(task, state.weights).calibration]
        return {"without_threshold": swamped}
