"""The grids of simulations: our own, which opens no socket and needs no Ray, and that of Flower's engine."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

_RUN_ID = 1
_COORDINATOR = 1
_FIRST_NODE = 2
PARTITION = "partition-id"  # Flower's own name for a node's place in a simulation


class InProcessGrid(Grid):
    """Delivers a copy of each message to the ClientApp, as a network would.

    A round's messages go through ``spread``, which may answer several at once.
    """

    def __init__(self, app: ClientApp, nodes: int, spread: Callable[..., Iterable[Message]] = map) -> None:
        self._app = app
        self._spread = spread
        self._run = Run.create_empty(_RUN_ID)
        self._contexts = {_FIRST_NODE + index: _context(_FIRST_NODE + index, index) for index in range(nodes)}
        self._replies: dict[str, Message] = {}
        self._ids = itertools.count(1)
        # Flower stamps these on each new message, and only its own runtimes set them.
        TaskIdentity.run_id = _RUN_ID
        TaskIdentity.node_id = _COORDINATOR
        TaskIdentity.task_id = 1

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


def is_flowers_simulation(grid: Grid) -> bool:
    """Say whether a grid is that of Flower's simulation engine, which reaches no real site."""
    from flwr.superlink.grid import InMemoryGrid

    return isinstance(grid, InMemoryGrid)
