"""The ServerApp: it runs a study's rounds on whatever grid it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from sottovoce.errors import SottovoceError
from sottovoce.evaluation.calibration import calibration_arrays
from sottovoce.methods.build import build_learners
from sottovoce.methods.learner import Learner
from sottovoce.models.voice import VoiceModel
from sottovoce.progress import Progress
from sottovoce.protocol.messages import (
    Arrays,
    EvaluationRequest,
    Purpose,
    RoundRequest,
    ensemble_weights,
    under,
)
from sottovoce.server.checkpoints import NOT_KEPT, Checkpoint, CheckpointFile
from sottovoce.server.histograms import Histograms
from sottovoce.server.participation import Participation, ReplyChecks
from sottovoce.server.transport import Transport
from sottovoce.strategies import aggregation_for
from sottovoce.strategies.aggregation import Aggregation, Average, UnusableSumError
from sottovoce.strategies.optimizer import ServerOptimizer
from sottovoce.strategies.plan import histogram_parts
from sottovoce.study.schema import StageRun, Study


@dataclass(frozen=True)
class Trained:
    """A study's ensemble, the checkpoint that it ended on, and any results of its private evaluation."""

    speech: list[VoiceModel]
    text: list[VoiceModel]
    checkpoint: Checkpoint
    private_results: dict[str, Any] = field(default_factory=dict)


def server_app(
    study: Study,
    deliver: Callable[[Trained], None],
    progress: Progress,
    *,
    checkpoints: CheckpointFile = NOT_KEPT,
    participation_of: Callable[[Grid], Participation] | None = None,
) -> ServerApp:
    """Return the app that runs this study, from its checkpoint if it has one, and delivers its models.

    Without ``participation_of`` each site is asked once a round, and one usable reply is enough.
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        sites = participation_of(grid) if participation_of else Participation(Transport(grid), progress)
        deliver(_Run(study, sites, checkpoints, progress).train())

    return app


class _Run:
    def __init__(
        self, study: Study, sites: Participation, checkpoints: CheckpointFile, progress: Progress
    ) -> None:
        self._study, self._sites, self._checkpoints, self._progress = study, sites, checkpoints, progress
        self._at = sites.convene(study, checkpoints.load(study))
        checkpoints.save(self._at)  # whoever is asked from here on may spend, and must be in the statement
        self._roster_is_open = bool(self._at.roster)

    def train(self) -> Trained:
        at, learners = self._at, build_learners(self._study, self._at.tasks)
        for member, learner in enumerate(learners):
            learner.load(under(member, at.finished))
        for stage_run in self._study.stage_runs()[at.stage_run :]:
            learner = learners[stage_run.member]
            learner.load(weights := self._train_stage(stage_run, learner))
            at.finished |= {f"{stage_run.member}/{name}": value for name, value in weights.items()}
            at.stage_run, at.round = at.stage_run + 1, 0
        self._refuse_if_untrained()
        models, seeds = [learner.model for learner in learners], self._study.voting.seeds
        tasks = self._histograms(Purpose.CALIBRATION, learners[:seeds]).calibrated(
            models[0].task_list, at.histograms
        )
        for model in models:
            model.task_list = tasks
        results = self._histograms(Purpose.EVALUATION, learners[:seeds]).results(tasks, at.histograms)
        return Trained(models[:seeds], models[seeds:], at, results)

    def _refuse_if_untrained(self) -> None:
        """A quorum can hold without the only site that has a task, or with sites that have only spent."""
        at, cure = self._at, "so no model was made. To train again, give the study another name."
        if len(at.heard) < len(self._study.stage_runs()):
            raise SottovoceError(
                f"Every round of a stage was lost or spent before, and nothing was learnt in it, {cure}"
            )
        learnt = {task for card in at.cards if card.name in at.used for task in card.tasks}
        if idle := [task for task in at.tasks if task not in learnt]:
            raise SottovoceError(f"No site that has {' or '.join(idle)} labels was in any round, {cure}")

    def _histograms(self, purpose: Purpose, learners: Sequence[Learner]) -> Histograms:
        """Ask for them once. The checkpoint keeps them, so that a resumed run does not draw them again."""
        study, at = self._study, self._at
        release = Histograms(study, purpose, [card for card in at.cards if card.tasks])
        if purpose in histogram_parts(study) and not at.holds(purpose):
            weights = ensemble_weights([learner.arrays(study.stages) for learner in learners])
            if purpose is Purpose.EVALUATION and study.privacy.calibration:
                weights |= calibration_arrays(learners[0].model.task_list)
            request = EvaluationRequest(study=at.study, weights=weights, purpose=purpose)
            replies = self._sites.evaluations([card.name for card in release.cards], request)
            at.histograms |= release.believed(replies, self._progress.warn)
            self._checkpoints.save(at)
        return release

    def _train_stage(self, stage_run: StageRun, learner: Learner) -> Arrays:
        stage, at = stage_run.stage, self._at
        aggregation = aggregation_for(self._study, at.stage_run, partial(learner.shapes, stage))
        weights = learner.arrays(self._study.stages_of(stage_run.member))
        checks = {c.name: partial(aggregation.fault, card=c) for c in at.cards if aggregation.sent(c)}
        optimizer = ServerOptimizer(weights, stage, learner.scales(stage))
        if at.round:
            optimizer.restore(at.round, at.optimizer)
        label = f"Training: {stage.name}" + (f", member {stage_run.member + 1}" if stage_run.member else "")
        left = range(at.round, stage.rounds)
        for number in self._progress.track(left, label, len(left)):
            request = RoundRequest(
                study=at.study, stage_run=at.stage_run, round=number, weights=optimizer.weights
            )
            replies, averages = self._round(aggregation, request, checks)
            optimizer.step(averages)
            at.round, at.optimizer = number + 1, optimizer.state()
            at.used |= {site: at.used.get(site, 0) + 1 for site in replies}
            at.heard = sorted({*at.heard, at.stage_run}) if replies else at.heard
            self._checkpoints.save(at)
            self._sites.reached(at)
        return optimizer.result()

    def _round(
        self, aggregation: Aggregation, request: RoundRequest, checks: ReplyChecks
    ) -> tuple[list[str], dict[str, Average]]:
        """Return the sites that are in a round, and their averages. A round that is lost has neither."""
        if self._study.privacy.shares_noise:
            roster = self._roster()
            request, checks = replace(request, roster=tuple(roster.values())), {s: checks[s] for s in roster}
        replies = self._sites.gradients(request, checks)
        if not replies:
            self._at.roster = {}
        try:
            by_card = {card: replies[card.name] for card in self._at.cards if card.name in replies}
            return list(replies), aggregation.average(by_card)
        except UnusableSumError as error:
            self._progress.warn(
                f"Round {request.round + 1} of {aggregation.stage.name} is discarded: {error}."
            )
            return [], {}

    def _roster(self) -> dict[str, str]:
        """A site answers one roster a round, so it is stored first, and a run that goes on repeats it."""
        at = self._at
        if not self._roster_is_open and (roster := self._sites.roster(self._study, at.cards)) != at.roster:
            at.roster = roster
            self._checkpoints.save(at)
        self._roster_is_open = False
        return at.roster
