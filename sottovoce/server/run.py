"""The coordinator's side of a study: it asks for each round of each release, and builds the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.methods.ensemble import Ensemble
from sottovoce.models.voice import VoiceModel
from sottovoce.progress import Progress
from sottovoce.protocol.messages import RoundRequest
from sottovoce.server.checkpoints import Checkpoint, CheckpointFile
from sottovoce.server.participation import Participation
from sottovoce.strategies.aggregation import Aggregation, UnusableSumError
from sottovoce.strategies.aggregations import aggregation_for
from sottovoce.strategies.plan import Part, in_running_order, plan_of
from sottovoce.strategies.releases.base import NoisedSum, Phase
from sottovoce.strategies.releases.gradients import Gradients
from sottovoce.study.schema import Study


@dataclass(frozen=True)
class Trained:
    """A study's ensemble, the checkpoint that it ended on, and what its releases add to the report."""

    speech: list[VoiceModel]
    text: list[VoiceModel]
    checkpoint: Checkpoint
    results: dict[str, Any] = field(default_factory=dict)

    @property
    def private_results(self) -> dict[str, Any]:
        """Each task's figures from the private evaluation, if there was one."""
        return self.results.get("private_results", {})


class StudyRun:
    """One run of a study, from its checkpoint if it has one."""

    def __init__(
        self, study: Study, sites: Participation, checkpoints: CheckpointFile, progress: Progress
    ) -> None:
        self._study = study
        self._sites = sites
        self._checkpoints = checkpoints
        self._progress = progress
        self._checkpoint = sites.start_run(study, checkpoints.load(study))
        # Whoever is asked from here on may spend, and so must be in the privacy statement.
        checkpoints.save(self._checkpoint)
        self._roster_is_open = bool(self._checkpoint.roster)
        self._model = Ensemble(study, self._checkpoint.tasks)

    def train(self) -> Trained:
        """Make every release that is still to be made, and return the model."""
        checkpoint = self._checkpoint
        parts = in_running_order(plan_of(self._study))
        for part in parts:
            if part.release.phase <= Phase.TRAINING:
                self._make(part)
        self._refuse_if_untrained()
        for part in parts:
            if part.release.phase > Phase.TRAINING:
                self._make(part)
        self._model.load(checkpoint.state.weights)
        results: dict[str, Any] = {}
        for part in parts:
            replied = checkpoint.replied.get(part.release.name, [])
            cards = [card for card in checkpoint.cards if card.name in replied]
            results |= part.release.results(self._model, checkpoint.state, cards)
        return Trained(self._model.speech, self._model.text, checkpoint, results)

    def _make(self, part: Part) -> None:
        release = part.release
        checkpoint = self._checkpoint
        aggregation = aggregation_for(part, self._model)
        left = range(checkpoint.steps_done.get(release.name, 0), release.steps)
        for number in self._progress.track(left, f"Running {release.label}", len(left)):
            inputs = release.inputs(self._model, checkpoint.state)
            request = RoundRequest(study=checkpoint.study, part=part.number, round=number, weights=inputs)
            sites, sums = self._round(aggregation, request)
            release.absorb(self._model, checkpoint.state, number, sums)
            self._record(part, number, sites)
        release.conclude(self._model, checkpoint.state, release.steps)

    def _round(
        self, aggregation: Aggregation, request: RoundRequest
    ) -> tuple[list[str], Mapping[str, NoisedSum]]:
        """Return the sites that are in a round, and their sums. A round that is lost has neither."""
        part = aggregation.part
        cards = [card for card in self._checkpoint.cards if aggregation.sent(card)]
        if part.is_masked:
            roster = self._roster()
            request = replace(request, roster=tuple(roster.values()))
            cards = [card for card in cards if card.name in roster]
        checks = {card.name: partial(aggregation.fault, card=card) for card in cards}
        replies = self._sites.replies(part, request, checks)
        if not replies:
            self._checkpoint.roster = {}
        try:
            return list(replies), aggregation.combine(
                {card: replies[card.name] for card in cards if card.name in replies}
            )
        except UnusableSumError as error:
            self._progress.warn(f"Round {request.round + 1} of {part.release.label} is discarded: {error}.")
            return [], {}

    def _roster(self) -> dict[str, str]:
        """A site answers one roster a round, so it is stored first, and a run that goes on repeats it."""
        checkpoint = self._checkpoint
        if not self._roster_is_open:
            roster = self._sites.roster(self._study, checkpoint.cards)
            if roster != checkpoint.roster:
                checkpoint.roster = roster
                self._checkpoints.save(checkpoint)
        self._roster_is_open = False
        return checkpoint.roster

    def _record(self, part: Part, number: int, sites: list[str]) -> None:
        checkpoint = self._checkpoint
        name = part.release.name
        checkpoint.steps_done[name] = number + 1
        if sites:
            checkpoint.replied[name] = sorted({*checkpoint.replied.get(name, ()), *sites})
        else:
            checkpoint.lost[name] = checkpoint.lost.get(name, 0) + 1
        if part.release.phase is Phase.TRAINING:
            for site in sites:
                checkpoint.used[site] = checkpoint.used.get(site, 0) + 1
        self._checkpoints.save(checkpoint)
        self._sites.round_done(checkpoint, part, sites)

    def _refuse_if_untrained(self) -> None:
        """A quorum can hold without the only site that has a task, or with sites that have only spent."""
        checkpoint = self._checkpoint
        cure = "so no model was made. To train again, give the study another name."
        last_stages = {stage.stage_run.member: stage.name for stage in Gradients.of_study(self._study)}
        if not all(name in checkpoint.replied for name in last_stages.values()):
            raise SottovoceError(f"Every round of the last stage was lost or spent before, {cure}")
        learnt = {task for card in checkpoint.cards if card.name in checkpoint.used for task in card.tasks}
        if idle := [task for task in checkpoint.tasks if task not in learnt]:
            raise SottovoceError(f"No site that has {' or '.join(idle)} labels was in any round, {cure}")
