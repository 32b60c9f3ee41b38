"""What a running study tells the status page and the event log, and how it hears that it should stop."""

import json
import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from sottovoce.privacy.budget import ChargeCounts, Group, epsilon_spent, trusted_charges
from sottovoce.privacy.statement import assumption, at_several_sites
from sottovoce.progress import Progress
from sottovoce.protocol.messages import RoundRequest
from sottovoce.server.checkpoints import Checkpoint
from sottovoce.server.study_queue import Job, State, StudyQueue
from sottovoce.strategies.plan import Part, charges_made, charges_of, plan_of
from sottovoce.study.schema import Study

SERVER_LOG = logging.getLogger("sottovoce.server")


class SupersededError(Exception):
    """The study was cancelled, or submitted again with new rules."""


def planned_cost(study: Study) -> dict[str, Any]:
    """Return what the status needs beside a trusted epsilon, since the gateway loads no accountant."""
    privacy = study.privacy
    if not (privacy.shares_noise and math.isfinite(privacy.epsilon) and study.seed is None):
        return {}
    epsilon = epsilon_spent(charges_of(study), Group.TRAINING, privacy.delta)
    several = at_several_sites(charges_of(study), privacy.delta, privacy.max_sites_per_participant)
    trusted = epsilon_spent(trusted_charges(charges_of(study)), Group.TRAINING, privacy.delta)
    return {
        "trusted_epsilon": trusted,
        "no_trust_epsilon": epsilon,
        "assumption": assumption(privacy.colluders) + several,
    }


class StudyProgress(Progress):
    """Follows one study from one start to its end."""

    def __init__(self, queue: StudyQueue, job: Job, study: Study) -> None:
        self.job = job
        self.standings: dict[str, str] = {}  # the last that was heard of each site
        self.warnings: list[str] = []
        self._queue, self._study, self._events = queue, study, queue.folder.events
        self._plan = plan_of(study)
        self._progress = job.progress
        self._said = ""
        self._logged: dict[str, object] = {}

    def check(self) -> None:
        """Raise if the run should stop."""
        now = self._queue.job(self.job.offer.study)
        if not now or (now.state, now.submissions) != (State.RUNNING, self.job.submissions):
            raise SupersededError

    def pause(self, seconds: float) -> None:
        """Wait, unless the run should stop."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self.check()
            time.sleep(min(left, 0.5))

    def say(self, message: str) -> None:
        """Show what the study is doing."""
        if message != self._said:
            SERVER_LOG.info("%s: %s", self.job.name, message)
        self._said = message
        progress = json.dumps(self._progress | {"standings": self.standings})
        if not self._queue.update(self.job, message=message, progress=progress):
            raise SupersededError

    def warn(self, text: str) -> None:
        """Log a warning, and keep it for the report."""
        self.warnings.append(text)
        self._events.add("warning", study=self.job.offer.study, text=text)
        SERVER_LOG.warning("%s: %s", self.job.name, text)

    def note_standings(self, standings: Mapping[str, str], request: RoundRequest | None = None) -> None:
        """Note how each site answered a roll call or a round. Each fault is logged once a round."""
        self.standings |= standings
        place = {"part": request.part, "round": request.round + 1} if request else {}
        for site, standing in standings.items():
            if standing not in ("ready", "replied") and self._logged.get(site) != (standing, place):
                self._logged[site] = (standing, place)
                self._events.add("left out", study=self.job.offer.study, site=site, reason=standing, **place)
                SERVER_LOG.warning("%s: %s is left out: %s.", self.job.name, site, standing)

    def run_started(self, checkpoint: Checkpoint) -> None:
        """Note who takes part, and from where."""
        sites = {card.name: {"size": card.size, "tasks": card.tasks} for card in checkpoint.cards}
        self._events.add("convened", study=checkpoint.study, steps_done=checkpoint.steps_done, sites=sites)
        self._show(checkpoint)

    def round_done(self, checkpoint: Checkpoint, part: Part, sites: Sequence[str]) -> None:
        """Note a finished round, and whose replies are in it."""
        number = checkpoint.steps_done[part.release.name]
        self._events.add("round", study=checkpoint.study, part=part.number, round=number, sites=list(sites))
        self._show(checkpoint)

    def _show(self, checkpoint: Checkpoint) -> None:
        study = self._study
        done = checkpoint.rounds_done(study)
        total = sum(stage_run.stage.rounds for stage_run in study.stage_runs())
        made = charges_made(self._plan, checkpoint.steps_done)
        if any(part.release.sample_rate < 1 for part in self._plan):
            made = charges_of(study)  # sampled rounds take seconds to account for, so show the whole cost
        self._progress = {
            "rounds_done": done,
            "epsilon_spent": self._epsilon(made),
            "used": dict(checkpoint.used),
        }
        if study.privacy.shares_noise:
            self._progress |= planned_cost(study)
            self._progress["trusted_epsilon_spent"] = self._epsilon(trusted_charges(made))
        self.say(f"{done:,} of {total:,} rounds done.")

    def _epsilon(self, made: ChargeCounts) -> float | None:
        spent = epsilon_spent(made, Group.TRAINING, self._study.privacy.delta)
        return spent if math.isfinite(spent) and self._study.seed is None else None
