"""A Flower grid on the SuperLink that keeps its deadline and trusts no site.

Flower's own polls every 3 s, waits two hours for a site that died while uploading, takes a site's word for
who a reply is from, and never notices that a restarted site has lost its message.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from flwr.app import Context, Error, Message, RecordDict
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree, PullObjectRequest
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.serverapp import ServerApp
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError, inflate_object_from_contents
from flwr.supercore.run import Run
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.superlink.grid import HttpGrid

from sottovoce.protocol.flower.presence import Presence
from sottovoce.protocol.flower.superlink import SuperLinkError

_STAMP_POLL_SECONDS = 0.02
_LINK_POLL_SECONDS = 2.0
_MOST_SENDS = 4


@dataclass
class _Pending:
    """A message that is still unanswered."""

    message: Message
    sent: int  # when it was last sent, in nanoseconds
    sends: int = 1
    reply: ObjectTree | None = None  # announced, but perhaps not yet uploaded

    @property
    def node(self) -> int:
        return self.message.metadata.dst_node_id


class LinkGrid(HttpGrid):
    """The grid of one run.

    Args:
        enrolled: Returns the nodes that may still reply.
        check: Called while waiting. It raises if the run should end.
    """

    def __init__(
        self,
        client: RuntimeHttpClient,
        run: Run,
        presence: Presence,
        enrolled: Callable[[], Collection[int]],
        check: Callable[[], None],
    ) -> None:
        super().__init__(token="unused")  # the client has its own
        self._client = client
        self._presence = presence
        self._enrolled = enrolled
        self._check = check
        self._pending: dict[str, _Pending] = {}
        self._abandoned: set[str] = set()
        self.set_run(run)

    def serve(self, app: ServerApp) -> None:
        """Run a ServerApp to its end."""
        app(self, Context(self.run.run_id, self.node.node_id, {}, RecordDict(), {}))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Yield each reply that comes within ``timeout``, marked as from the node that was asked."""
        deadline = time.monotonic() + (timeout or 0.0)
        self._send(list(messages))
        idle_since = self._idle_stamps()
        while self._pending:
            self._wait(idle_since, deadline)
            # A node replies before it is idle, so the stamps must be read before the replies.
            idle_since = self._idle_stamps()
            yield from self._collect()
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                break
            self._forget_revoked()
            self._send_lost_again(idle_since, seconds_left)
        for message_id in list(self._pending):
            self._abandon(message_id)

    def _send(self, messages: Sequence[Message], sends: int = 1) -> None:
        try:
            ids = list(self.push_messages(messages))
        except ObjectPushError as error:
            raise SuperLinkError(str(error)) from error
        sent = time.time_ns()
        self._presence.messages_left.set()
        for message_id, message in zip(ids, messages, strict=False):
            if message_id:
                self._pending[message_id] = _Pending(message, sent, sends)

    def _idle_stamps(self) -> dict[int, int]:
        return {pending.node: self._presence.idle(pending.node).read() for pending in self._pending.values()}

    def _wait(self, idle_since: dict[int, int], deadline: float) -> None:
        """Return when a node has become idle, which it does just after it replies."""
        self._check()
        until = min(deadline, time.monotonic() + _LINK_POLL_SECONDS)
        while time.monotonic() < until and self._idle_stamps().items() <= idle_since.items():
            time.sleep(_STAMP_POLL_SECONDS)

    def _collect(self) -> list[Message]:
        """Return the replies that are whole. Asking after abandoned ones makes the SuperLink delete them."""
        unannounced = [id_ for id_, pending in self._pending.items() if pending.reply is None]
        request = PullAppMessagesRequest(message_ids=[*unannounced, *self._abandoned])
        found = self._runtime_client.PullMessages(request)
        for head, tree in zip(found.messages_list, found.message_object_trees, strict=True):
            message_id = head.metadata.reply_to_message_id
            self._abandoned.discard(message_id)
            if message_id in self._pending:
                self._pending[message_id].reply = tree
            else:
                self._delete(tree)
        replies = []
        for message_id, pending in list(self._pending.items()):
            reply = self._download(pending)
            if reply is not None:
                replies.append(reply)
                del self._pending[message_id]
        return replies

    def _download(self, pending: _Pending) -> Message | None:
        if pending.reply is None:
            return None
        contents = {}
        for part in iterate_object_tree(pending.reply):
            request = PullObjectRequest(node=self.node, run_id=self.run.run_id, object_id=part.object_id)
            pulled = self._runtime_client.PullObject(request)
            if not pulled.object_available:
                return None
            contents[part.object_id] = pulled.object_content
        self._delete(pending.reply)
        return reply_to(pending.message, pending.reply.object_id, contents)

    def _forget_revoked(self) -> None:
        enrolled = self._enrolled()
        for message_id, pending in list(self._pending.items()):
            if pending.node not in enrolled:
                self._abandon(message_id)

    def _send_lost_again(self, idle_since: dict[int, int], seconds: float) -> None:
        """Repeat each message whose node has been idle since it left, and so will never reply to it.

        Asking again is free: a site answers from its ledger, or says that the round is spent.
        """
        for message_id, pending in list(self._pending.items()):
            if idle_since[pending.node] > pending.sent and pending.sends < _MOST_SENDS:
                self._abandon(message_id)
                kind = pending.message.metadata.message_type
                again = Message(pending.message.content, pending.node, kind, ttl=seconds)
                self._send([again], pending.sends + 1)

    def _abandon(self, message_id: str) -> None:
        reply = self._pending.pop(message_id).reply
        if reply is None:
            self._abandoned.add(message_id)
        else:
            self._delete(reply)

    def _delete(self, tree: ObjectTree) -> None:
        self._runtime_client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(
                node=self.node, run_id=self.run.run_id, message_object_id=tree.object_id
            )
        )


def reply_to(request: Message, root: str, contents: dict[str, bytes]) -> Message:
    """Return a reply with the content or the error code that a site uploaded, and none of its metadata."""
    try:
        given = inflate_object_from_contents(root, contents)
        if not isinstance(given, Message):
            raise TypeError("not a message")
        if given.has_error():
            return Message(Error(given.error.code), reply_to=request)
        return Message(given.content, reply_to=request)
    except Exception:  # whatever a site uploads, the round goes on
        return Message(RecordDict(), reply_to=request)
