"""Runs the installed ServerApp for each submitted study, from wherever that study had come to."""

import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from flwr.serverapp import Grid

from sottovoce.errors import SottovoceError
from sottovoce.methods.objective import load_plugins
from sottovoce.protocol.flower.empty_app import empty_app
from sottovoce.protocol.flower.link_grid import LinkGrid
from sottovoce.protocol.flower.presence import Presence
from sottovoce.protocol.flower.superlink import SuperLink
from sottovoce.protocol.messages import Arrays, RoundRequest, SiteCard
from sottovoce.protocol.sites import printable
from sottovoce.runtime.bundle import MODEL
from sottovoce.server.absence import MissingSitesError
from sottovoce.server.app import server_app
from sottovoce.server.checkpoints import CHECKPOINT, Checkpoint, CheckpointFile
from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.participation import Participation, ReplyChecks, Roster
from sottovoce.server.progress import SERVER_LOG, StudyProgress, SupersededError
from sottovoce.server.quorum import Quorum
from sottovoce.server.registry import SiteRegistry
from sottovoce.server.results import result_files
from sottovoce.server.run import StudyRun, Trained
from sottovoce.server.site_states import SiteStates
from sottovoce.server.study_queue import Job, StudyQueue, StudyState
from sottovoce.server.submission import study_of
from sottovoce.server.transport import NetworkTransport
from sottovoce.storage.files import write_atomically
from sottovoce.strategies.plan import Part
from sottovoce.study.schema import Study

_PUBLISH_SECONDS = 600
_QUEUE_POLL_SECONDS = 0.5
_RETRY_SECONDS = 2


@dataclass(frozen=True)
class Runner:
    """Runs one coordinator's studies.

    Args:
        link: Without one no site can be reached, and a study can only be finished.
        hub: The folder of a device hub to publish to.
        app: What Flower is told that a run is.
    """

    folder: CoordinatorFolder
    link: SuperLink | None
    hub: Path | None = None
    app: bytes = field(default_factory=empty_app)

    @property
    def _queue(self) -> StudyQueue:
        return StudyQueue(self.folder)

    def serve(self) -> None:
        """Run studies for ever."""
        while True:
            job = self._queue.next()
            if job:
                self.conduct(job)
            time.sleep(_QUEUE_POLL_SECONDS)

    def finish_those_asked_for(self) -> None:
        """End every study that ``server finish`` has queued."""
        while (job := self._queue.next()) and job.rules.finish:
            self.conduct(job)

    def conduct(self, job: Job) -> None:
        """Run a study until it finishes, pauses or is superseded, or until the SuperLink fails."""
        try:
            self._end(job, StudyState.FINISHED, self._run(job))
        except SupersededError:
            SERVER_LOG.info("%s: stopped, since the queue has changed.", job.name)
        except httpx.HTTPError as error:
            SERVER_LOG.warning("%s: the SuperLink is away (%s). Trying again.", job.name, printable(error))
            time.sleep(_RETRY_SECONDS)
        except (SottovoceError, OSError) as error:
            self._end(job, StudyState.PAUSED, str(error))
        except Exception as error:  # restarting would only meet it again, and hold up the other studies
            SERVER_LOG.exception("%s: failed", job.name)
            message = f"It failed with {type(error).__name__}. The service's log says where."
            self._end(job, StudyState.PAUSED, message)

    def _run(self, job: Job) -> str:
        """Train a study, write its files, and say what became of them."""
        study = study_of(self.folder, job)
        progress = StudyProgress(self._queue, job, study)
        job.folder.mkdir(parents=True, exist_ok=True)
        try:
            trained = self._train(progress, CheckpointFile(job.folder / CHECKPOINT))
        except MissingSitesError as missing:
            raise SottovoceError(progress.pause_message(missing)) from None
        progress.show(trained.checkpoint)
        files = result_files(study, trained, synthetic=job.rules.synthetic)
        progress.check()
        for name, data in files.items():
            write_atomically(job.folder / name, data)
        published = self._publish(job, self.hub) if self.hub and MODEL in files else ""
        return f"Wrote {', '.join(files)} to {job.folder}.{published}"

    def _train(self, progress: StudyProgress, checkpoints: CheckpointFile) -> Trained:
        rules = progress.job.rules
        if self.link is None:
            return StudyRun(progress.study, _NoSites(), checkpoints, progress, finish=rules.finish).train()
        registry = SiteRegistry(self.folder)

        def quorum_on(grid: Grid) -> Quorum:
            transport = NetworkTransport(grid, rules.deadline_seconds, registry.nodes)
            return Quorum(transport, SiteStates(self.folder).all, progress)

        results: list[Trained] = []
        app = server_app(
            progress.study,
            results.append,
            progress,
            checkpoints=checkpoints,
            participation_of=quorum_on,
            finish=rules.finish,
        )
        presence = Presence(self.folder.run)
        with self.link.run(self.app) as (client, run):
            LinkGrid(client, run, presence, lambda: registry.nodes().values(), progress.check).serve(app)
        return results[0]

    def _publish(self, job: Job, hub: Path) -> str:
        """Offer a study's model to a hub. Its refusal takes nothing from the study."""
        model = job.folder / MODEL
        command = [sys.executable, "-P", "-m", "sottovoce", "hub", "publish", str(model), "--hub", str(hub)]
        refusal = None
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_PUBLISH_SECONDS
            )
            if done.returncode:
                refusal = done.stderr.strip().rpartition("\n")[2] or "It gave no reason."
        except subprocess.TimeoutExpired:
            refusal = f"It took over {_PUBLISH_SECONDS} s."
        self.folder.events.add("published", study=job.offer.study, hub=str(hub), refusal=refusal)
        return f" The hub did not take it. {refusal}" if refusal else f" Published it to {hub}."

    def _end(self, job: Job, state: StudyState, message: str) -> None:
        if self._queue.update(job, state=state, message=message):
            self.folder.events.add(state.value, study=job.offer.study, message=message)
            SERVER_LOG.info("%s: %s. %s", job.name, state.value, message)


class _NoSites(Participation):
    """The sites of a coordinator that is not running, all of which are out of reach."""

    def start_run(self, study: Study, earlier: Checkpoint | None) -> Checkpoint:
        if earlier is None:
            raise MissingSitesError({}, present=0, needed=1)
        return earlier

    def roster(self, part: Part, cards: Sequence[SiteCard]) -> Roster:
        raise MissingSitesError({}, present=0, needed=len(cards))

    def replies(self, part: Part, request: RoundRequest, checks: ReplyChecks) -> dict[str, Arrays]:
        raise MissingSitesError({}, present=0, needed=len(checks))


def serve(folder: str, link_socket: str, hub: str, *plugins: str) -> None:
    """Be the runner."""
    load_plugins(plugins)
    Runner(CoordinatorFolder(Path(folder)), SuperLink(Path(link_socket)), Path(hub) if hub else None).serve()
