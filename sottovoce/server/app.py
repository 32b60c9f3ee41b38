"""The ServerApp: it runs a study's rounds on whatever grid it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from sottovoce.errors import SottovoceError
from sottovoce.methods.build import build_learners
from sottovoce.methods.learner import Learner
from sottovoce.methods.plan import mechanism_for, releases_of
from sottovoce.models.voice import VoiceModel
from sottovoce.progress import Progress
from sottovoce.server.checkpoints import NOT_KEPT, Checkpoints, Position
from sottovoce.server.evaluation import private_results
from sottovoce.server.messenger import Messenger
from sottovoce.server.panel import Panel
from sottovoce.strategies.optimizer import ServerOptimizer
from sottovoce.strategies.replies import Expectation, average
from sottovoce.study.schema import Leg, Study
from sottovoce.wire.messages import Arrays, EvaluationRequest, RoundRequest, of_voters


@dataclass(frozen=True)
class Trained:
    """The models that a study ends with, one a voter, and any results of its private evaluation."""

    speech: list[VoiceModel]
    text: list[VoiceModel]
    private_results: dict[str, Any] = field(default_factory=dict)


def server_app(
    study: Study,
    deliver: Callable[[Trained], None],
    progress: Progress,
    *,
    checkpoints: Checkpoints = NOT_KEPT,
    panel_of: Callable[[Grid], Panel] | None = None,
) -> ServerApp:
    """Return the app that runs this study, from its checkpoint if it has one, and delivers its models.

    Without ``panel_of`` each site is asked once a round, and one usable reply is enough.
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        panel = panel_of(grid) if panel_of else Panel(Messenger(grid), progress)
        deliver(_Run(study, panel, checkpoints, progress).train())

    return app


class _Run:
    def __init__(self, study: Study, panel: Panel, checkpoints: Checkpoints, progress: Progress) -> None:
        self._study, self._digest = study, study.digest()
        self._panel = panel
        self._checkpoints = checkpoints
        self._progress = progress
        self._at: Position = panel.convene(self._digest, checkpoints.load(self._digest))
        checkpoints.save(self._at)  # whoever is asked from here on may spend, and must be in the statement

    def train(self) -> Trained:
        at, learners = self._at, build_learners(self._study, self._at.tasks)
        for voter, learner in enumerate(learners):
            own = f"{voter}/"
            _load(learner, {n.removeprefix(own): w for n, w in at.finished.items() if n.startswith(own)})
        for leg in self._study.legs()[at.leg :]:
            weights = self._train_leg(leg, learners[leg.voter])
            _load(learners[leg.voter], weights)
            at.finished |= {f"{leg.voter}/{name}": value for name, value in weights.items()}
            at.leg, at.round = at.leg + 1, 0
        self._refuse_if_untrained()
        models, seeds = [learner.model for learner in learners], self._study.voting.seeds
        return Trained(models[:seeds], models[seeds:], self._evaluate(learners[:seeds]))

    def _refuse_if_untrained(self) -> None:
        """A quorum can hold without the only site that has a task, or with sites that have only spent."""
        at, cure = self._at, "so no model was made. To train again, give the study another name."
        if len(at.heard) < len(self._study.legs()):
            raise SottovoceError(
                f"The sites had spent every round of a stage before, and nothing was learnt in it, {cure}"
            )
        learnt = {task for card in at.cards if card.name in at.used for task in card.tasks}
        if idle := [task for task in at.tasks if task not in learnt]:
            raise SottovoceError(f"No site that has {' or '.join(idle)} labels was in any round, {cure}")

    def _evaluate(self, learners: Sequence[Learner]) -> dict[str, Any]:
        if not self._study.privacy.private_evaluation:
            return {}
        own = [learner.weights(self._study.stages) for learner in learners]
        weights = of_voters([{name: value.numpy() for name, value in each.items()} for each in own])
        cards = [card for card in self._at.cards if card.tasks]
        request = EvaluationRequest(study=self._digest, weights=weights)
        replies = self._panel.evaluations([card.name for card in cards], request)
        return private_results(self._study, cards, replies, self._progress.warn)

    def _train_leg(self, leg: Leg, learner: Learner) -> Arrays:
        stage, at = leg.stage, self._at
        weights = {
            name: w.numpy().copy() for name, w in learner.weights(self._study.stages_of(leg.voter)).items()
        }
        release = releases_of(self._study)[at.leg]
        expected = {
            card.name: Expectation(
                {name: weights[name].shape for name in own}, mechanism_for(stage, release, card)
            )
            for card in at.cards
            if (own := learner.scales(stage, card.tasks))
        }
        optimizer = ServerOptimizer(weights, stage, learner.scales(stage))
        if at.round:
            optimizer.restore(at.round, at.optimizer)
        label = f"Training: {stage.name}" + (f", voter {leg.voter + 1}" if leg.voter else "")
        left = range(at.round, stage.rounds)
        for number in self._progress.track(left, label, len(left)):
            request = RoundRequest(study=self._digest, leg=at.leg, round=number, weights=optimizer.weights)
            replies = self._panel.gradients(request, expected)
            optimizer.step(average(replies, expected))
            at.round, at.optimizer = number + 1, optimizer.state()
            at.used |= {site: at.used.get(site, 0) + 1 for site in replies}
            at.heard = sorted({*at.heard, at.leg}) if replies else at.heard
            self._checkpoints.save(at)
            self._panel.reached(at)
        return optimizer.result()


def _load(learner: Learner, weights: Arrays) -> None:
    learner.load_state_dict({name: torch.tensor(value) for name, value in weights.items()}, strict=False)
