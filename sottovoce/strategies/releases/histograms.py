"""Histograms of scores by label: of the training people to calibrate, and of the held-out to evaluate."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from sottovoce.privacy.budget import Group
from sottovoce.protocol.messages import Arrays, Purpose, Shapes, SiteCard
from sottovoce.strategies.releases.base import Phase, PrivateRelease, RunState, SiteStep
from sottovoce.study.schema import Study
from sottovoce.study.tasks import TaskSettings

if TYPE_CHECKING:
    from sottovoce.methods.ensemble import Ensemble
    from sottovoce.methods.site_data import PreparedPerson


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoreHistograms(PrivateRelease):
    """A person adds at most 1 to each task's histogram."""

    purpose: ClassVar[Purpose]

    def bound(self, tasks: Sequence[str]) -> float:
        """Every site uses the model's number of tasks, so that the sums can be masked."""
        return math.sqrt(len(tasks))

    def shapes(self, model: "Ensemble", tasks: Sequence[str] | None) -> Shapes:
        """Return a histogram for each of the site's tasks."""
        from sottovoce.evaluation.histograms import histogram_shape

        wanted = [task for task in model.task_list if tasks is None or task.name in tasks]
        return {task.name: histogram_shape(task, self.purpose) for task in wanted}

    def contributions(self, step: SiteStep) -> Callable[["PreparedPerson"], Mapping[str, np.ndarray]]:
        """Score each person as a device would, with the weights that the request holds."""
        from sottovoce.evaluation.histograms import person_histogram

        scorer = step.data.model.scorer(step.inputs)

        def contribution(person: "PreparedPerson") -> dict[str, np.ndarray]:
            scores = step.data.scores(scorer, person)
            return {
                task.name: person_histogram(task, self.purpose, person.labels(task.name), scores)
                for task in scorer.settings.task_list
            }

        return contribution


@dataclass(frozen=True, kw_only=True, eq=False)
class Calibration(ScoreHistograms):
    """Platt scaling and an operating point for each task."""

    phase = Phase.CALIBRATION
    purpose = Purpose.CALIBRATION

    @classmethod
    def of_study(cls, study: Study) -> Sequence[Self]:
        """Return the release, if the study gives it a share."""
        if not study.privacy.calibration:
            return []
        return [
            cls(study=study, name="calibration", label="the calibration", share=study.privacy.calibration)
        ]

    def described(self) -> str:
        """Say whose scores they are, and why."""
        return "a histogram of training people's scores for each task, to calibrate them"

    def inputs(self, model: "Ensemble", state: RunState) -> Arrays:
        """Return every speech member's weights."""
        return model.speech_weights(state.weights, calibrated=False)

    def conclude(self, model: "Ensemble", state: RunState, steps_done: int) -> None:
        """Fit each task that has a histogram."""
        from sottovoce.evaluation.calibration import calibration_array, fit_calibration

        sums = self.kept_sums(state)
        for task in model.task_list:
            if task.name in sums:
                target = self.study.tasks.get(task.name, TaskSettings()).target
                state.weights |= calibration_array(task.name, fit_calibration(task, *sums[task.name], target))


@dataclass(frozen=True, kw_only=True, eq=False)
class Evaluation(ScoreHistograms):
    """Private results on people who never train."""

    phase = Phase.AFTER_TRAINING
    groups = (Group.HELD_OUT,)
    purpose = Purpose.EVALUATION

    @classmethod
    def of_study(cls, study: Study) -> Sequence[Self]:
        """Return the release, unless the study turns it off."""
        if not study.privacy.private_evaluation:
            return []
        return [cls(study=study, name="evaluation", label="the private evaluation", share=1.0)]

    def described(self) -> str:
        """Say whose scores they are."""
        return "a histogram of held-out people's scores for each task"

    def inputs(self, model: "Ensemble", state: RunState) -> Arrays:
        """Return every speech member's weights, and any calibration."""
        return model.speech_weights(state.weights, calibrated=bool(self.study.privacy.calibration))

    def results(self, model: "Ensemble", state: RunState, sites: Sequence[SiteCard]) -> dict[str, Any]:
        """Return each task's figures, with intervals that include the noise."""
        from sottovoce.evaluation.histograms import private_figures

        sums = self.kept_sums(state)
        results = {}
        for task in model.task_list:
            if task.name in sums:
                names = [card.name for card in sites if task.name in card.tasks]
                results[task.name] = {"sites": names, **private_figures(task, *sums[task.name])}
        return {"private_results": results}
