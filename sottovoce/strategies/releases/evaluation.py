"""Private evaluation: tables of the held-out people's scores by label, sex and age band."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sottovoce.privacy.budget import Group
from sottovoce.protocol.messages import Arrays, Shapes, SiteCard
from sottovoce.strategies.releases.base import NoisedSum, Phase, PrivateRelease, RunState, SiteStep
from sottovoce.strategies.releases.calibration import Calibration
from sottovoce.study.schema import Study
from sottovoce.tasks import Task

if TYPE_CHECKING:
    from sottovoce.evaluation.calibration import ScoreDistribution
    from sottovoce.methods.ensemble import Ensemble
    from sottovoce.methods.site_data import PreparedPerson


@dataclass(frozen=True, kw_only=True, eq=False)
class Evaluation(PrivateRelease):
    """Results on people who never train. A person adds a length of at most 1 to each task's tables."""

    phase = Phase.AFTER_TRAINING
    groups = (Group.HELD_OUT,)

    @classmethod
    def of_study(cls, study: Study) -> Sequence[Self]:
        """Return the release, unless the study turns it off."""
        if not study.privacy.private_evaluation:
            return []
        return [cls(study=study, name="evaluation", label="the private evaluation", share=1.0)]

    def described(self) -> str:
        """Say whose scores they are."""
        return "histograms of held-out people's scores for each task, by label, sex and age band"

    def bound(self, tasks: Sequence[str]) -> float:
        """Every site uses the model's number of tasks, so that the sums can be masked."""
        return math.sqrt(len(tasks))

    def shapes(self, model: "Ensemble", tasks: Sequence[str] | None) -> Shapes:
        """Return the tables of each of the site's tasks."""
        from sottovoce.evaluation.private.tables import table_shapes

        wanted = [task for task in model.task_list if tasks is None or task.name in tasks]
        return {f"{task.name}/{name}": shape for task in wanted for name, shape in table_shapes(task).items()}

    def inputs(self, model: "Ensemble", state: RunState) -> Arrays:
        """Return every speech member's weights, any calibration, and the design of each task's tables."""
        weights = model.speech_weights(state.weights, calibrated=bool(self.study.privacy.calibration))
        return weights | self._designs(model, state)

    def contributions(self, step: SiteStep) -> Callable[["PreparedPerson"], Mapping[str, np.ndarray]]:
        """Score each person as a device would, with the weights that the request holds."""
        from sottovoce.evaluation.calibration import person_cases
        from sottovoce.evaluation.metadata import groups_of
        from sottovoce.evaluation.private.tables import Design, person_tables

        scorer = step.data.model.scorer(step.inputs)
        designs = {task: Design.unpacked(step.inputs[f"design/{task}"]) for task in step.data.model.tasks}

        def contribution(person: "PreparedPerson") -> dict[str, np.ndarray]:
            scores = step.data.scores(scorer, person)
            groups = groups_of(person.participant, ())
            tables = {}
            for task in scorer.settings.task_list:
                cases = person_cases(task, person.labels(task.name), scores)
                for name, table in person_tables(task, designs[task.name], cases, groups).items():
                    tables[f"{task.name}/{name}"] = table
            return tables

        return contribution

    def absorb(self, model: "Ensemble", state: RunState, step: int, sums: Mapping[str, NoisedSum]) -> None:
        """Keep the designs with the sums, which cannot be read without them."""
        super().absorb(model, state, step, sums)
        state.kept[self.name] |= self._designs(model, state)

    def results(self, model: "Ensemble", state: RunState, sites: Sequence[SiteCard]) -> dict[str, Any]:
        """Return each task's figures, with intervals that include the noise."""
        from sottovoce.evaluation.calibration import with_calibration
        from sottovoce.evaluation.private.figures import private_figures
        from sottovoce.evaluation.private.tables import TABLES, Design, band_scores

        sums = self.kept_sums(state)
        results = {}
        for declared in model.task_list:
            task = with_calibration(declared, state.weights)
            own = {name: sums[f"{task.name}/{name}"] for name in TABLES if f"{task.name}/{name}" in sums}
            if not own:
                continue
            design = Design.unpacked(state.kept[self.name][f"design/{task.name}"])
            training = self._training_scores(task, state)
            band_middles = None
            if training and np.allclose(design.edges, band_scores(task, training)[1::2]):
                band_middles = band_scores(task, training)[::2]
            tables = {name: total for name, (total, _) in own.items()}
            noise = max(noise for _, noise in own.values())
            results[task.name] = {
                "sites": [card.name for card in sites if task.name in card.tasks],
                "threshold": None if len(task.outputs) > 1 else task.threshold,
                **private_figures(task, design, tables, noise, band_middles),
            }
        return {"private_results": results}

    def _designs(self, model: "Ensemble", state: RunState) -> Arrays:
        from sottovoce.evaluation.calibration import with_calibration
        from sottovoce.evaluation.private.tables import fitted_design, plain_design

        designs = {}
        for declared in model.task_list:
            task = with_calibration(declared, state.weights)
            design = plain_design(task)
            if training := self._training_scores(task, state):
                # The held-out people have nearly the whole budget, and the calibration had a share of it.
                design = fitted_design(task, training, training.noise * self.study.privacy.calibration**0.5)
            designs[f"design/{task.name}"] = design.packed()
        return designs

    def _training_scores(self, task: Task, state: RunState) -> "ScoreDistribution | None":
        """Return what the calibration found of a task's scores, if it found anything."""
        from sottovoce.evaluation.calibration import score_distribution

        if not task.calibration:
            return None
        (calibration,) = Calibration.of_study(self.study)
        return score_distribution(*calibration.kept_sums(state)[task.name])
