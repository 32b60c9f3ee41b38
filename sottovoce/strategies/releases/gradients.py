"""DP-SGD: one stage of one member of the ensemble. Each round releases a sum of clipped gradients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np

from sottovoce.protocol.messages import Arrays, Shapes, of_member, under
from sottovoce.strategies.releases.base import NoisedSum, Phase, PrivateRelease, RunState, SiteStep
from sottovoce.strategies.releases.optimizer import ServerOptimizer
from sottovoce.study.schema import StageRun, Study

if TYPE_CHECKING:
    from sottovoce.methods.ensemble import Ensemble
    from sottovoce.methods.site_data import PreparedPerson


@dataclass(frozen=True, kw_only=True, eq=False)
class Gradients(PrivateRelease):
    """A person's contribution is their gradient over everything that the stage trains."""

    phase = Phase.TRAINING
    sent_as_mean = True

    stage_run: StageRun

    @classmethod
    def of_study(cls, study: Study) -> Sequence[Self]:
        """Return one release for each stage of each member."""
        return [
            cls(
                study=study,
                name=f"stage {number}",
                label=f"the stage {run.stage.name}" + (f" of member {run.member + 1}" if run.member else ""),
                share=run.share,
                steps=run.stage.rounds,
                sample_rate=run.stage.sample_rate,
                stage_run=run,
            )
            for number, run in enumerate(study.stage_runs())
        ]

    @property
    def may_share_noise(self) -> bool:
        """Gradients are masked in every study whose sites share the noise."""
        return True

    def bound(self, tasks: Sequence[str]) -> float:
        """Return the stage's clip norm."""
        return self.stage_run.stage.clip_norm

    def shapes(self, model: "Ensemble", tasks: Sequence[str] | None) -> Shapes:
        """Return the weights that the stage trains, less the heads of other sites' tasks."""
        return model.learners[self.stage_run.member].shapes(self.stage_run.stage, tasks)

    def inputs(self, model: "Ensemble", state: RunState) -> Arrays:
        """Return the member's current weights."""
        member = self.stage_run.member
        if self.name in state.kept:
            return self._optimizer(model, state, 0).weights
        return model.start_of(member) | under(member, state.weights)

    def clipped_sum(self, step: SiteStep, people: Sequence["PreparedPerson"]) -> np.ndarray:
        """Compute many people at once. After an error, halve them until those who cause it are found."""
        try:
            return step.data.gradients.clipped_sum(self.stage_run, step.number, step.inputs, people, step.key)
        except Exception:
            if len(people) <= 1:
                step.on_fault("A participant's gradient failed")
                shapes = self.shapes(step.data.model, step.data.card.tasks)
                return np.zeros(sum(math.prod(shape) for shape in shapes.values()))
        half = len(people) // 2
        return self.clipped_sum(step, people[:half]) + self.clipped_sum(step, people[half:])

    def absorb(self, model: "Ensemble", state: RunState, step: int, sums: Mapping[str, NoisedSum]) -> None:
        """Take one step of the optimiser."""
        optimizer = self._optimizer(model, state, step)
        learner = model.learners[self.stage_run.member]
        optimizer.step(sums, partial(learner.proximal_step, self.stage_run.stage))
        state.kept[self.name] = optimizer.state()

    def conclude(self, model: "Ensemble", state: RunState, steps_done: int) -> None:
        """End the stage on the mean weights of its last rounds."""
        if self.name in state.kept:
            weights = self._optimizer(model, state, steps_done).result()
            state.weights |= of_member(self.stage_run.member, weights)
            del state.kept[self.name]

    def _optimizer(self, model: "Ensemble", state: RunState, steps_done: int) -> ServerOptimizer:
        member = self.stage_run.member
        stage = self.stage_run.stage
        weights = model.start_of(member) | under(member, state.weights)
        optimizer = ServerOptimizer(weights, stage, model.learners[member].scales(stage))
        if self.name in state.kept:
            optimizer.restore(steps_done, state.kept[self.name])
        return optimizer
