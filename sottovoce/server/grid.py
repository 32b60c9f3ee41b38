"""A Flower grid on the SuperLink that keeps its deadline and trusts no site.

Flower's own polls every 3 s, waits two hours for a site that died while uploading, takes a site's word for
who a reply is from, and never notices that a restarted site has lost its message.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from flwr.app import Error, Message, RecordDict
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree, PullObjectRequest
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError, inflate_object_from_contents
from flwr.supercore.run import Run
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.superlink.grid import HttpGrid

from sottovoce.server.link import LinkError
from sottovoce.server.presence import Presence
from sottovoce.server.roster import Roster

_GLANCE_SECONDS, _POLL_SECONDS = 0.02, 2.0
_MOST_SENDS = 4


@dataclass
class _Pending:
    """A message that is still unanswered."""

    message: Message
    sent: int  # when it was last sent, in nanoseconds
    sends: int = 1
    reply: ObjectTree | None = None  # announced, but perhaps not yet uploaded


class LinkGrid(HttpGrid):
    """``check`` is called while waiting, and raises if the run should end."""

    def __init__(
        self, client: RuntimeHttpClient, run: Run, roster: Roster, check: Callable[[], None]
    ) -> None:
        super().__init__(token="unused")  # the client has its own
        self._client, self._roster, self._check = client, roster, check
        self._presence = Presence(roster.folder.run)
        self._abandoned: set[str] = set()
        self.set_run(run)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Sequence[Message]:
        """Return the replies that come within ``timeout``, each marked as from the node that was asked."""
        deadline = time.monotonic() + (timeout or 0.0)
        unanswered, replies = self._send(list(messages)), []
        idle = self._idle(unanswered)
        while unanswered:
            self._wait(unanswered, idle, deadline)
            idle = self._idle(
                unanswered
            )  # before looking for replies, since a node replies before it is idle
            replies += self._collect(unanswered)
            if (left := deadline - time.monotonic()) <= 0:
                break
            self._forget_revoked(unanswered)
            self._send_lost_again(unanswered, idle, left)
        for message_id in list(unanswered):
            self._abandon(unanswered, message_id)
        return replies

    def _send(self, messages: Sequence[Message]) -> dict[str, _Pending]:
        try:
            ids = list(self.push_messages(messages))
        except ObjectPushError as error:
            raise LinkError(str(error)) from error
        sent = time.time_ns()
        self._presence.bell.set()
        return {id_: _Pending(message, sent) for id_, message in zip(ids, messages, strict=False) if id_}

    def _idle(self, unanswered: dict[str, _Pending]) -> dict[int, int]:
        nodes = [pending.message.metadata.dst_node_id for pending in unanswered.values()]
        return {node: self._presence.idle(node).read() for node in nodes}

    def _wait(self, unanswered: dict[str, _Pending], idle: dict[int, int], deadline: float) -> None:
        self._check()
        until = min(deadline, time.monotonic() + _POLL_SECONDS)
        while time.monotonic() < until and self._idle(unanswered).items() <= idle.items():
            time.sleep(_GLANCE_SECONDS)

    def _collect(self, unanswered: dict[str, _Pending]) -> list[Message]:
        """Asking after abandoned messages too is what makes the SuperLink delete them."""
        asked = [id_ for id_, pending in unanswered.items() if pending.reply is None] + list(self._abandoned)
        found = self._runtime_client.PullMessages(PullAppMessagesRequest(message_ids=asked))
        for head, tree in zip(found.messages_list, found.message_object_trees, strict=True):
            self._abandoned.discard(head.metadata.reply_to_message_id)
            if pending := unanswered.get(head.metadata.reply_to_message_id):
                pending.reply = tree
            else:
                self._delete(tree)
        replies = {id_: self._downloaded(pending) for id_, pending in unanswered.items()}
        return [reply for id_, reply in replies.items() if reply and unanswered.pop(id_)]

    def _downloaded(self, pending: _Pending) -> Message | None:
        if pending.reply is None:
            return None
        contents = {}
        for part in iterate_object_tree(pending.reply):
            request = PullObjectRequest(node=self.node, run_id=self.run.run_id, object_id=part.object_id)
            if not (pulled := self._runtime_client.PullObject(request)).object_available:
                return None
            contents[part.object_id] = pulled.object_content
        self._delete(pending.reply)
        return _reply_to(pending.message, pending.reply.object_id, contents)

    def _forget_revoked(self, unanswered: dict[str, _Pending]) -> None:
        enrolled = self._roster.nodes().values()
        for message_id, pending in list(unanswered.items()):
            if pending.message.metadata.dst_node_id not in enrolled:
                self._abandon(unanswered, message_id)

    def _send_lost_again(self, unanswered: dict[str, _Pending], idle: dict[int, int], seconds: float) -> None:
        """A node that has been idle since its message left, and has not replied, never will.

        Asking again is free: a site answers from its ledger, or says that the round is spent.
        """
        for message_id, pending in list(unanswered.items()):
            lost = pending.message.metadata
            if idle[lost.dst_node_id] > pending.sent and pending.sends < _MOST_SENDS:
                self._abandon(unanswered, message_id)
                again = Message(pending.message.content, lost.dst_node_id, lost.message_type, ttl=seconds)
                for new_id, new in self._send([again]).items():
                    unanswered[new_id], new.sends = new, pending.sends + 1

    def _abandon(self, unanswered: dict[str, _Pending], message_id: str) -> None:
        if (reply := unanswered.pop(message_id).reply) is None:
            self._abandoned.add(message_id)
        else:
            self._delete(reply)

    def _delete(self, tree: ObjectTree) -> None:
        self._runtime_client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(
                node=self.node, run_id=self.run.run_id, message_object_id=tree.object_id
            )
        )


def _reply_to(request: Message, root: str, contents: dict[str, bytes]) -> Message:
    """Take a site's content or error code, and none of its metadata."""
    try:
        given = inflate_object_from_contents(root, contents)
        if not isinstance(given, Message):
            raise TypeError("not a message")
        if given.has_error():
            return Message(Error(given.error.code), reply_to=request)
        return Message(given.content, reply_to=request)
    except Exception:  # whatever a site uploads, the round goes on
        return Message(RecordDict(), reply_to=request)
