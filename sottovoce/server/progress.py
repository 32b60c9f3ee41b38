"""What a running study tells the status and the event log, and how it hears that it should stop."""

import json
import logging
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from sottovoce.privacy.budget import ChargeCounts, Group, epsilon_spent, trusted_charges
from sottovoce.privacy.statement import assumption, at_several_sites
from sottovoce.progress import Progress
from sottovoce.protocol.messages import Refusal
from sottovoce.server.absence import Absence, MissingSitesError, reasons
from sottovoce.server.checkpoints import Checkpoint
from sottovoce.server.study_queue import Job, StudyQueue, StudyState
from sottovoce.strategies.plan import Part, charges_made, charges_of, in_running_order, plan_of
from sottovoce.strategies.releases.base import Phase
from sottovoce.study.schema import Study

SERVER_LOG = logging.getLogger("sottovoce.server")
_SAVE_EVERY_SECONDS = 1
_CHECK_EVERY_SECONDS = 0.5


class SupersededError(Exception):
    """The study was cancelled or submitted again, or another must go first."""


def planned_cost(study: Study) -> dict[str, Any]:
    """Return what the status needs beside a trusted epsilon, since the gateway loads no accountant."""
    privacy = study.privacy
    if not (privacy.shares_noise and math.isfinite(privacy.epsilon) and study.seed is None):
        return {}
    charges = charges_of(study)
    several = at_several_sites(charges, privacy.delta, privacy.max_sites_per_participant)
    return {
        "trusted_epsilon": epsilon_spent(trusted_charges(charges), Group.TRAINING, privacy.delta),
        "no_trust_epsilon": epsilon_spent(charges, Group.TRAINING, privacy.delta),
        "assumption": assumption(privacy.colluders) + several,
    }


class StudyProgress(Progress):
    """Follows one study from one start to its end."""

    def __init__(self, queue: StudyQueue, job: Job, study: Study) -> None:
        self.job = job
        self.study = study
        self._queue = queue
        self._events = queue.folder.events
        self._parts = in_running_order(plan_of(study))
        self._facts: dict[str, Any] = (
            job.progress | planned_cost(study) | {"standings": {}, "is_waiting": False}
        )
        self._message = ""
        self._checkpoint: Checkpoint | None = None
        self._logged_absences: dict[str, Absence] = {}
        self._has_unsaved_standings = False
        self._saved_at = -math.inf

    def now(self) -> float:
        """Return the time in seconds, on the clock that ``pause`` waits by."""
        return time.monotonic()

    def check(self) -> None:
        """Raise if the run should stop."""
        first = self._queue.next()
        if first is None or (first.offer.study, first.submissions) != (
            self.job.offer.study,
            self.job.submissions,
        ):
            raise SupersededError
        if self._has_unsaved_standings and self.now() >= self._saved_at + _SAVE_EVERY_SECONDS:
            self._save()

    def pause(self, seconds: float) -> None:
        """Wait, unless the run should stop."""
        until = self.now() + seconds
        while self.now() < until:
            self.check()
            time.sleep(max(0.0, min(until - self.now(), _CHECK_EVERY_SECONDS)))

    def warn(self, text: str) -> None:
        """Log a warning."""
        self._events.add("warning", study=self.job.offer.study, text=text)
        SERVER_LOG.warning("%s: %s", self.job.name, text)

    def note_standing(self, site: str, standing: str) -> None:
        """Note how a site stands. It is shown within a second or two."""
        self._facts["standings"][site] = standing
        self._has_unsaved_standings = True
        if standing == "replied":
            self._logged_absences.pop(site, None)

    def note_absent(self, absent: Mapping[str, Absence]) -> None:
        """Note why sites are absent, and log each reason that is new and is a fault."""
        for site, absence in absent.items():
            self.note_standing(site, "" if absence.is_site_state else absence.reason)
            is_expected = absence.is_passing or absence.refusal is Refusal.NOT_APPROVED
            if is_expected or self._logged_absences.get(site) == absence:
                continue
            self._logged_absences[site] = absence
            place = self._place()
            self._events.add(
                "left out", study=self.job.offer.study, site=site, reason=absence.reason, **place
            )
            SERVER_LOG.warning("%s: %s is left out: %s.", self.job.name, site, absence)

    def run_started(self, checkpoint: Checkpoint) -> None:
        """Note who takes part, and from where."""
        sites = {card.name: {"size": card.size, "tasks": card.tasks} for card in checkpoint.cards}
        self._events.add("convened", study=checkpoint.study, steps_done=checkpoint.steps_done, sites=sites)
        self.show(checkpoint)

    def round_lost(self, absent: Mapping[str, Absence]) -> None:
        """Log that the open round is given up."""
        self.warn(f"{self._next_round()} is lost, since a masked sum needs every reply. {reasons(absent)}")

    def round_done(self, checkpoint: Checkpoint, part: Part, sites: Sequence[str]) -> None:
        """Log and show a round that is over, and whose replies are in it."""
        number = checkpoint.steps_done[part.release.name]
        self._events.add("round", study=checkpoint.study, part=part.number, round=number, sites=list(sites))
        self.show(checkpoint)

    def show(self, checkpoint: Checkpoint) -> None:
        """Show how far the study has come, and what that has cost. An open round is paid for."""
        self._checkpoint = checkpoint
        rounds = checkpoint.rounds(self.study)
        self._facts |= {
            "rounds_done": rounds.trained + rounds.lost,
            "rounds_lost": rounds.lost,
            "open_round": self._next_round() if checkpoint.is_open else None,
            "used": dict(checkpoint.used),
            "is_waiting": False,
        }
        made = self._charges_made(checkpoint)
        self._facts["epsilon_spent"] = self._epsilon(made)
        if self.study.privacy.shares_noise:
            self._facts["trusted_epsilon_spent"] = self._epsilon(trusted_charges(made))
        self._say(f"{rounds}.")

    def show_waiting(self, missing: MissingSitesError) -> None:
        """Show whom the study is waiting for."""
        self._facts["is_waiting"] = True
        if self._checkpoint is None or missing.present >= missing.needed:
            self._say(f"Waiting for {', '.join(sorted(missing.absent)) or 'more sites to join'}.")
        else:
            self._say(f"{self._shortfall(missing)} Asking again.")

    def pause_message(self, missing: MissingSitesError) -> str:
        """Say why the study has paused, and what its operator can do."""
        self._save()
        if self._checkpoint is None:
            return (
                f"Too few sites: {missing.present} ready, and the quorum is {missing.needed}. "
                f"{reasons(missing.absent) or 'No other site has joined.'} Nothing has been spent. "
                "Submit the study again to go on."
            )
        cure = "Submit the study again to go on"
        if self._checkpoint.rounds(self.study).trained:
            cure += ", or run sottovoce server finish to make a model from the rounds so far"
        return f"{self._shortfall(missing)} {cure}."

    def _shortfall(self, missing: MissingSitesError) -> str:
        counted = f"{missing.present} of the {missing.needed} sites that it needs"
        return f"{self._next_round()} has {counted}. {reasons(missing.absent)}".strip()

    def _next_part(self) -> Part | None:
        """Return the part whose round is open, or is the next to be."""
        return self._checkpoint.next_part(self._parts) if self._checkpoint else None

    def _next_round(self) -> str:
        """Name the round that is open or next. Training rounds are counted through all the stages."""
        part = self._next_part()
        if self._checkpoint is None or part is None:
            return "The next round"
        if part.release.phase is not Phase.TRAINING:
            return f"The round for {part.release.label}"
        rounds = self._checkpoint.rounds(self.study)
        return f"Round {rounds.trained + rounds.lost + 1:,}"

    def _place(self) -> dict[str, int]:
        part = self._next_part()
        if self._checkpoint is None or part is None:
            return {}
        return {"part": part.number, "round": self._checkpoint.steps_done.get(part.release.name, 0) + 1}

    def _charges_made(self, checkpoint: Checkpoint) -> ChargeCounts:
        if any(part.release.sample_rate < 1 for part in self._parts):
            return charges_of(
                self.study
            )  # sampled rounds take seconds to account for, so show the whole cost
        steps_paid = Counter(checkpoint.steps_done)
        part = self._next_part()
        if checkpoint.is_open and part:
            steps_paid[part.release.name] += 1
        return charges_made(self._parts, steps_paid)

    def _epsilon(self, made: ChargeCounts) -> float | None:
        spent = epsilon_spent(made, Group.TRAINING, self.study.privacy.delta)
        return spent if math.isfinite(spent) and self.study.seed is None else None

    def _say(self, message: str) -> None:
        if message != self._message:
            SERVER_LOG.info("%s: %s", self.job.name, message)
        self._message = message
        self._save()

    def _save(self) -> None:
        """A study stays in the queue until it has sites to run with."""
        state = StudyState.RUNNING if self._checkpoint else StudyState.QUEUED
        progress = json.dumps(self._facts)
        if not self._queue.update(self.job, state=state, message=self._message, progress=progress):
            raise SupersededError
        self._has_unsaved_standings = False
        self._saved_at = self.now()
