"""The coordinator's side of a study: it asks for each round of each release, and builds the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.methods.ensemble import Ensemble
from sottovoce.models.voice import VoiceModel
from sottovoce.progress import Progress
from sottovoce.protocol.messages import RoundRequest, SiteCard
from sottovoce.server.absence import MissingSitesError
from sottovoce.server.checkpoints import Checkpoint, CheckpointFile, UntrainedError
from sottovoce.server.participation import Participation
from sottovoce.strategies.aggregation import Aggregation, UnusableSumError
from sottovoce.strategies.aggregations import aggregation_for
from sottovoce.strategies.plan import Part, in_running_order, plan_of
from sottovoce.strategies.releases.base import NoisedSum, Phase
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
    """One run of a study, from its checkpoint if it has one.

    Args:
        finish: Train no further. Make the releases that follow training if there are sites for them.
    """

    def __init__(
        self,
        study: Study,
        sites: Participation,
        checkpoints: CheckpointFile,
        progress: Progress,
        *,
        finish: bool = False,
    ) -> None:
        self._study = study
        self._sites = sites
        self._checkpoints = checkpoints
        self._progress = progress
        self._finish = finish
        self._parts = in_running_order(plan_of(study))
        self._checkpoint = sites.start_run(study, checkpoints.load(study))
        # Whoever is asked from here on may spend, and so must be in the privacy statement.
        checkpoints.save(self._checkpoint)
        self._model = Ensemble(study, self._checkpoint.tasks)

    def train(self) -> Trained:
        """Make every release that is still to be made, and return the model."""
        checkpoint = self._checkpoint
        if self._finish:
            self._cut_training_short()
        for part in self._parts:
            if part.release.phase <= Phase.TRAINING:
                if not checkpoint.is_cut_short:
                    self._make(part)
                self._conclude(part)
        members = self._usable_members()
        seeds = self._study.voting.seeds
        # Sites score people with every member, so their histograms would be of another model than this.
        if set(members) >= set(range(seeds)):
            self._make_releases_after_training()
        self._model.load(checkpoint.state.weights)
        results: dict[str, Any] = {}
        for part in self._parts:
            replied = checkpoint.replied.get(part.release.name, [])
            cards = [card for card in checkpoint.cards if card.name in replied]
            results |= part.release.results(self._model, checkpoint.state, cards)
        speech = [self._model.learners[member].model for member in members if member < seeds]
        text = [self._model.learners[member].model for member in members if member >= seeds]
        return Trained(speech, text, checkpoint, results)

    def _cut_training_short(self) -> None:
        self._checkpoint.usable_members(self._study)  # if there can be no model, nothing is given up
        part = self._checkpoint.next_part(self._parts)
        if part and part.release.phase <= Phase.TRAINING:
            self._lose_any_open_round(part)
            self._checkpoint.is_cut_short = True
            self._checkpoints.save(self._checkpoint)

    def _usable_members(self) -> list[int]:
        """A quorum can hold without the only site that has a task, or with sites that have only spent."""
        try:
            return self._checkpoint.usable_members(self._study)
        except UntrainedError as error:
            raise SottovoceError(f"{error} To train again, give the study another name.") from None

    def _make_releases_after_training(self) -> None:
        for part in self._parts:
            if part.release.phase > Phase.TRAINING:
                try:
                    self._make(part)
                except MissingSitesError:
                    if not self._finish:
                        raise
                    self._lose_any_open_round(part)
                    return
                self._conclude(part)

    def _make(self, part: Part) -> None:
        """Ask for each round of a part that is not over yet."""
        release = part.release
        checkpoint = self._checkpoint
        aggregation = aggregation_for(part, self._model)
        left = range(checkpoint.steps_done.get(release.name, 0), release.steps)
        for number in self._progress.track(left, f"Running {release.label}", len(left)):
            sites, sums = self._round(aggregation, number)
            release.absorb(self._model, checkpoint.state, number, sums)
            self._record(part, sites)

    def _conclude(self, part: Part) -> None:
        steps_done = self._checkpoint.steps_done.get(part.release.name, 0)
        part.release.conclude(self._model, self._checkpoint.state, steps_done)

    def _round(self, aggregation: Aggregation, number: int) -> tuple[list[str], Mapping[str, NoisedSum]]:
        """Return the sites that are in a round, and their sums. A round that is lost has neither."""
        part = aggregation.part
        checkpoint = self._checkpoint
        cards = [card for card in checkpoint.cards if aggregation.sent(card)]
        if not checkpoint.is_open:
            self._open_round(part, cards)
        if part.is_masked:
            cards = [card for card in cards if card.name in checkpoint.roster]
        request = RoundRequest(
            study=checkpoint.study,
            part=part.number,
            round=number,
            weights=part.release.inputs(self._model, checkpoint.state),
            roster=tuple(checkpoint.roster.values()),
        )
        checks = {card.name: partial(aggregation.fault, card=card) for card in cards}
        replies = self._sites.replies(part, request, checks)
        try:
            sums = aggregation.combine({card: replies[card.name] for card in cards if card.name in replies})
        except UnusableSumError as error:
            self._progress.warn(f"Round {number + 1} of {part.release.label} is discarded: {error}.")
            return [], {}
        return sorted(replies), sums

    def _open_round(self, part: Part, cards: Sequence[SiteCard]) -> None:
        """A site answers one roster a round, so it is stored first, and a run that goes on repeats it."""
        checkpoint = self._checkpoint
        checkpoint.roster = self._sites.roster(part, cards)
        checkpoint.is_open = True
        if self._sites.has_lasting_ledgers:
            self._checkpoints.save(checkpoint)
        self._sites.round_opened(checkpoint)

    def _lose_any_open_round(self, part: Part) -> None:
        checkpoint = self._checkpoint
        if checkpoint.is_open:
            number = checkpoint.steps_done.get(part.release.name, 0)
            part.release.absorb(self._model, checkpoint.state, number, {})
            self._record(part, [])

    def _record(self, part: Part, sites: list[str]) -> None:
        """Checkpoint the open round as over, with these sites in its sum."""
        checkpoint = self._checkpoint
        name = part.release.name
        checkpoint.close_round()
        checkpoint.steps_done[name] = checkpoint.steps_done.get(name, 0) + 1
        if sites:
            checkpoint.replied[name] = sorted({*checkpoint.replied.get(name, ()), *sites})
        else:
            checkpoint.lost[name] = checkpoint.lost.get(name, 0) + 1
        if part.release.phase is Phase.TRAINING:
            for site in sites:
                checkpoint.used[site] = checkpoint.used.get(site, 0) + 1
        self._checkpoints.save(checkpoint)
        self._sites.round_done(checkpoint, part, sites)
