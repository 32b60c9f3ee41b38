"""The process that runs the installed ServerApp for each submitted study, from wherever it had come to."""

import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from flwr.app import Context, RecordDict
from flwr.serverapp import Grid

from sottovoce.errors import SottovoceError
from sottovoce.methods.objective import load_plugins
from sottovoce.protocol.sites import empty_app, printable
from sottovoce.runtime.bundle import MODEL
from sottovoce.server.app import server_app
from sottovoce.server.checkpoints import CHECKPOINT, CheckpointFile
from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.grid import LinkGrid
from sottovoce.server.link import Link
from sottovoce.server.participation import Quorum
from sottovoce.server.progress import SERVER_LOG, StudyProgress, SupersededError
from sottovoce.server.results import result_files
from sottovoce.server.roster import Roster
from sottovoce.server.run import Trained
from sottovoce.server.study_queue import Job, State, StudyQueue
from sottovoce.server.submission import study_of
from sottovoce.server.transport import NetworkTransport
from sottovoce.storage.files import write_atomically
from sottovoce.study.schema import Study

_PUBLISH_SECONDS = 600


@dataclass(frozen=True)
class Runner:
    """``hub`` is the folder of a device hub to publish to. ``app`` is what Flower is told that a run is."""

    link: Link
    hub: Path | None = None
    app: bytes = field(default_factory=empty_app)

    @property
    def _queue(self) -> StudyQueue:
        return StudyQueue(self.link.folder)

    def serve(self) -> None:
        """Run studies for ever."""
        while True:
            if job := self._queue.next():
                self.conduct(job)
            time.sleep(0.5)

    def conduct(self, job: Job) -> None:
        """Run a study until it finishes, pauses or is superseded, or until the SuperLink fails."""
        try:
            if self._queue.update(job, state=State.RUNNING):
                self._end(job, State.FINISHED, self._run(job))
        except SupersededError:
            SERVER_LOG.info("%s: stopped, since it was cancelled or submitted again.", job.name)
        except httpx.HTTPError as error:
            SERVER_LOG.warning("%s: the SuperLink is away (%s). Trying again.", job.name, printable(error))
            time.sleep(2)
        except (SottovoceError, OSError) as error:
            self._end(job, State.PAUSED, str(error))
        except Exception as error:  # restarting would only meet it again, and hold up the other studies
            SERVER_LOG.exception("%s: failed", job.name)
            self._end(
                job, State.PAUSED, f"It failed with {type(error).__name__}. The service's log says where."
            )

    def _run(self, job: Job) -> str:
        study = study_of(self.link.folder, job)
        progress, checkpoints = (
            StudyProgress(self._queue, job, study),
            CheckpointFile(job.folder / CHECKPOINT),
        )
        job.folder.mkdir(parents=True, exist_ok=True)
        trained = self._train(study, progress, checkpoints)
        files = result_files(study, trained, synthetic=job.rules.synthetic, warnings=progress.warnings)
        progress.check()
        for name, data in files.items():
            write_atomically(job.folder / name, data)
        published = self._publish(job, self.hub) if self.hub and MODEL in files else ""
        return f"Wrote {', '.join(files)} to {job.folder}.{published}"

    def _train(self, study: Study, progress: StudyProgress, checkpoints: CheckpointFile) -> Trained:
        roster, results = Roster(self.link.folder), list[Trained]()

        def participation_of(grid: Grid) -> Quorum:
            return Quorum(
                NetworkTransport(grid, progress.job.rules.deadline_seconds, roster.nodes), roster, progress
            )

        app = server_app(
            study, results.append, progress, checkpoints=checkpoints, participation_of=participation_of
        )
        with self.link.run(self.app) as (client, run):
            grid = LinkGrid(client, run, roster, progress.check)
            app(grid, Context(run.run_id, grid.node.node_id, {}, RecordDict(), {}))
        return results[0]

    def _publish(self, job: Job, hub: Path) -> str:
        """The hub has rules of its own, and its refusal takes nothing from the study."""
        command = [
            sys.executable,
            "-P",
            "-m",
            "sottovoce",
            "hub",
            "publish",
            str(job.folder / MODEL),
            "--hub",
            str(hub),
        ]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_PUBLISH_SECONDS
            )
            refusal = (
                (done.stderr.strip().splitlines() or ["It gave no reason."])[-1] if done.returncode else None
            )
        except subprocess.TimeoutExpired:
            refusal = f"It took over {_PUBLISH_SECONDS} s."
        self.link.folder.events.add("published", study=job.offer.study, hub=str(hub), refusal=refusal)
        return f" The hub did not take it. {refusal}" if refusal else f" Published it to {hub}."

    def _end(self, job: Job, state: State, message: str) -> None:
        if self._queue.update(job, state=state, message=message):
            self.link.folder.events.add(state.value, study=job.offer.study, message=message)
            SERVER_LOG.info("%s: %s. %s", job.name, state.value, message)


def serve(folder: str, link_port: str, hub: str, *plugins: str) -> None:
    """Be the runner."""
    load_plugins(plugins)
    Runner(Link(CoordinatorFolder(Path(folder)), int(link_port)), Path(hub) if hub else None).serve()
