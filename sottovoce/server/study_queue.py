"""The studies that were submitted, and where each stands. They run one at a time, oldest first."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.protocol.sites import HASH_DIGITS, StudyOffer, printable
from sottovoce.server.folder import CoordinatorFolder


class StudyState(StrEnum):
    """A study is queued until it has sites to run with. One that stops goes on when it is submitted again."""

    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    CANCELLED = "cancelled"
    FINISHED = "finished"


@dataclass(frozen=True, kw_only=True)
class QuorumRules:
    """How the coordinator runs a study. None of it bears on privacy, so none of it needs approval."""

    quorum: int
    deadline_seconds: float
    wait_seconds: float  # for approvals, and for a quorum in any one round
    synthetic: bool = False
    finish: bool = False  # train no further, and make the model that the checkpoint allows


@dataclass(frozen=True, kw_only=True)
class Job:
    """One study. ``submissions`` counts how often it was submitted."""

    name: str
    offer: StudyOffer
    rules: QuorumRules
    submissions: int
    state: StudyState
    message: str
    progress: dict[str, Any]
    folder: Path

    @property
    def hash(self) -> str:
        """What a site approves."""
        return self.offer.study[:HASH_DIGITS]

    @property
    def open(self) -> bool:
        """Whether sites are shown it."""
        return self.state not in (StudyState.CANCELLED, StudyState.FINISHED)


@dataclass(frozen=True)
class StudyQueue:
    """The table of studies."""

    folder: CoordinatorFolder

    def jobs(self) -> list[Job]:
        """Return every study, oldest first."""
        with self.folder.database() as database:
            rows = database.execute("SELECT * FROM studies ORDER BY rowid").fetchall()
        return [
            Job(
                name=printable(name),
                offer=StudyOffer(**json.loads(offer)),
                rules=QuorumRules(**json.loads(rules)),
                submissions=submissions,
                state=StudyState(state),
                message=message,
                progress=json.loads(progress),
                folder=self.folder.path / "studies" / digest[:HASH_DIGITS],
            )
            for digest, name, offer, rules, submissions, state, message, progress in rows
        ]

    def job(self, digest: str) -> Job | None:
        """Return the study with this digest."""
        return next((job for job in self.jobs() if job.offer.study == digest), None)

    def next(self) -> Job | None:
        """Return the study to run now: one to be finished, else one that has begun, else the oldest."""
        waiting = [job for job in self.jobs() if job.state in (StudyState.RUNNING, StudyState.QUEUED)]
        return min(
            waiting, key=lambda job: (not job.rules.finish, job.state is StudyState.QUEUED), default=None
        )

    def submit(
        self, name: str, offer: StudyOffer, rules: QuorumRules, progress: dict[str, Any] | None = None
    ) -> None:
        """Queue a study, or give new rules to one that is not finished and let it go on."""
        earlier = self.job(offer.study)
        if earlier and earlier.rules.synthetic:  # earlier rounds are in the model
            rules = replace(rules, synthetic=True)
        with self.folder.database() as database:
            changed = database.execute(
                "INSERT INTO studies VALUES (?, ?, ?, ?, 1, 'queued', '', ?) "
                "ON CONFLICT (digest) DO UPDATE SET "
                "rules = excluded.rules, submissions = submissions + 1, message = '', "
                "state = iif(state = 'running', state, 'queued') WHERE state != 'finished'",
                (
                    offer.study,
                    name,
                    json.dumps(asdict(offer)),
                    json.dumps(asdict(rules)),
                    json.dumps(progress or {}),
                ),
            ).rowcount
        if not changed:
            raise SottovoceError(
                f"The study {name} has already finished. To run it again, at a further cost to each site, "
                "give it another name."
            )
        self.folder.events.add("submitted", study=offer.study, name=name, **asdict(rules))

    def follow(self, digest: str, tell: Callable[[str], None]) -> Job:
        """Pass on a study's news until it has finished. If it stops short of that, raise with the reason."""
        told = ""
        while True:
            job = self.job(digest)
            if job is None:
                raise SottovoceError("The study has gone.")
            if job.state is StudyState.FINISHED:
                return job
            if job.state in (StudyState.PAUSED, StudyState.CANCELLED):
                raise SottovoceError(f"{job.name} is {job.state}. {job.message}")
            if job.message and job.message != told:
                tell(job.message)
                told = job.message
            time.sleep(0.5)

    def find(self, wanted: str, *, or_cancelled: bool = False) -> Job:
        """Return the open study that has this name, or whose hash starts so."""
        jobs = [
            job for job in self.jobs() if job.open or (or_cancelled and job.state is StudyState.CANCELLED)
        ]
        start = wanted.strip().lower()
        named = [job for job in jobs if job.name == wanted]
        found = named or [job for job in jobs if start and job.offer.study.startswith(start)]
        if len(found) != 1:
            kind = "unfinished" if or_cancelled else "open"
            known = ", ".join(f"{job.name} ({job.hash[:8]})" for job in jobs) or "none"
            fault = "fits several studies; give a hash" if found else f"is no {kind} study's name or hash"
            raise SottovoceError(f"{wanted}: {fault}. The {kind} studies are: {known}.")
        return found[0]

    def cancel(self, wanted: str) -> Job:
        """Stop the study that ``find`` gives."""
        job = self.find(wanted)
        if not self.update(job, state=StudyState.CANCELLED, message="Submit it again to go on."):
            raise SottovoceError(f"{wanted}: has just changed. See sottovoce server status.")
        self.folder.events.add("cancelled", study=job.offer.study)
        return job

    def update(self, job: Job, **columns: str) -> bool:
        """Change a study, unless it has since been ended or submitted again. Say whether it was changed."""
        assignments = ", ".join(f"{name} = ?" for name in columns)
        with self.folder.database() as database:
            changed = database.execute(
                f"UPDATE studies SET {assignments} "
                "WHERE digest = ? AND submissions = ? AND state NOT IN ('cancelled', 'finished')",
                (*columns.values(), job.offer.study, job.submissions),
            )
            return changed.rowcount > 0
