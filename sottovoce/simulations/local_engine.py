"""The coordinator and its sites in one process, on a Flower grid that opens no socket and needs no Ray."""

import itertools
import logging
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from sottovoce.client import SITE_LOG
from sottovoce.client.app import client_app
from sottovoce.client.site import Site
from sottovoce.errors import SottovoceError
from sottovoce.privacy.threads import ParallelMap, thread_pool
from sottovoce.progress import Progress
from sottovoce.protocol.messages import Arrays, RoundRequest
from sottovoce.server.app import server_app
from sottovoce.server.checkpoints import NOT_KEPT, CheckpointFile
from sottovoce.server.participation import Participation, ReplyChecks
from sottovoce.server.run import Trained
from sottovoce.server.transport import Transport
from sottovoce.strategies.plan import Part
from sottovoce.strategies.releases.base import Phase
from sottovoce.study.schema import Study

_RUN_ID, _COORDINATOR, _FIRST_NODE = 1, 1, 2
PARTITION = "partition-id"  # Flower's own name for a node's place in a simulation


class InProcessGrid(Grid):
    """Delivers a copy of each message to the ClientApp, as a network would.

    A round's messages go through ``spread``, which may answer several at once.
    """

    def __init__(self, app: ClientApp, nodes: int, spread: ParallelMap = map) -> None:
        self._app, self._spread = app, spread
        self._run = Run.create_empty(_RUN_ID)
        self._contexts = {_FIRST_NODE + index: _context(_FIRST_NODE + index, index) for index in range(nodes)}
        self._replies: dict[str, Message] = {}
        self._ids = itertools.count(1)
        # Flower stamps these on each new message, and only its own runtimes set them.
        TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = _RUN_ID, _COORDINATOR, 1

    def serve(self, app: ServerApp) -> None:
        """Run a ServerApp to its end."""
        app(self, _context(_COORDINATOR, -1))

    def set_run(self, run: Run) -> None:
        """Set the run that this grid belongs to."""
        self._run = run

    @property
    def run(self) -> Run:
        """The run that this grid belongs to."""
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """Return a message for a node."""
        return Message(content, dst_node_id, message_type, group_id=group_id, ttl=ttl)

    def get_node_ids(self) -> Sequence[int]:
        """Return every node."""
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> Sequence[str]:
        """Have each message answered, and return the ids under which the replies wait."""
        messages = list(messages)
        ids = [str(next(self._ids)) for _ in messages]
        self._replies.update(zip(ids, self._spread(self._answer, messages), strict=True))
        return ids

    def _answer(self, message: Message) -> Message:
        return self._app(deepcopy(message), self._contexts[message.metadata.dst_node_id])

    def pull_messages(self, message_ids: Iterable[str]) -> Sequence[Message]:
        """Hand over each waiting reply, once."""
        return [self._replies.pop(id_) for id_ in message_ids if id_ in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Sequence[Message]:
        """Return the replies. Nothing waits on a network, so there is nothing to time out."""
        return self.pull_messages(self.push_messages(messages))


def _context(node: int, partition: int) -> Context:
    return Context(
        run_id=_RUN_ID, node_id=node, node_config={PARTITION: partition}, state=RecordDict(), run_config={}
    )


OnRound = Callable[[int, int, Arrays], None]  # a stage run, a round, and the weights that it starts from


_JOINING_SECONDS = 600


def federate(
    study: Study,
    sites: Sequence[Site],
    progress: Progress,
    *,
    on_round: OnRound | None = None,
    checkpoints: CheckpointFile = NOT_KEPT,
) -> Trained:
    """Run the study's rounds through the ServerApp and the ClientApp."""

    def participation_of(grid: Grid) -> Participation:
        return SimulatedParticipation(
            grid, len(sites), progress, lambda: [s.card.name for s in sites if s.faults], on_round
        )

    results: list[Trained] = []
    clients = client_app(lambda context: sites[int(context.node_config[PARTITION])])
    with site_log_shown(progress), thread_pool(len(sites)) as spread:
        InProcessGrid(clients, len(sites), spread).serve(
            server_app(
                study, results.append, progress, checkpoints=checkpoints, participation_of=participation_of
            )
        )
    return results[0]


class SimulatedParticipation(Participation):
    """A site hides its faults from the coordinator. Here one person runs both, and wants to be told.

    ``failed`` names the sites at which a computation has failed.
    """

    def __init__(
        self,
        grid: Grid,
        sites: int,
        progress: Progress,
        failed: Callable[[], list[str]],
        on_round: OnRound | None,
    ) -> None:
        deadline = time.monotonic() + _JOINING_SECONDS
        while len(list(grid.get_node_ids())) < sites:  # Flower's own engine adds its nodes one by one
            if time.monotonic() > deadline:
                raise SottovoceError("The simulation's engine did not start its sites. Try --engine local.")
            time.sleep(0.05)
        super().__init__(Transport(grid), progress)
        self._failed, self._watch = failed, on_round

    def replies(self, part: Part, request: RoundRequest, checks: ReplyChecks) -> dict[str, Arrays]:
        """Return the replies to a round, unless a site failed in it."""
        if self._watch and part.release.phase is Phase.TRAINING:
            self._watch(request.part, request.round, request.weights)
        replies = super().replies(part, request, checks)
        self._stop_if_failed()
        return replies

    def _stop_if_failed(self) -> None:
        if failed := self._failed():
            raise SottovoceError(
                f"A computation failed at {', '.join(failed)}, so no model was made. "
                "The messages above say why."
            )


class _Notes(logging.Handler):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.exc_info and (error := record.exc_info[1]):
            frames = [
                f for f in traceback.extract_tb(error.__traceback__) if "torch" not in Path(f.filename).parts
            ]
            text += f" at {frames[-1].filename}, line {frames[-1].lineno}: {error}"
        if text not in self._shown:
            self._shown.add(text)
            self._progress.note(text)  # it may name a file, so it goes in no report


@contextmanager
def site_log_shown(progress: Progress) -> Iterator[None]:
    """Whoever runs a simulation is also every site's operator, so they may read the sites' log."""
    handler = _Notes(progress)
    SITE_LOG.addHandler(handler)
    SITE_LOG.propagate = False
    try:
        yield
    finally:
        SITE_LOG.removeHandler(handler)
        SITE_LOG.propagate = True
