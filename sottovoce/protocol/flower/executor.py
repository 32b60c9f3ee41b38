"""Answers a SuperNode's messages with one installed ClientApp, in one long-lived process.

It stands in for Flower's SuperExec, which would start a process for each message and run whatever app the
coordinator had sent.
"""

import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

import httpx
from flwr.app import Context, Message
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from sottovoce.protocol.flower.clients import heartbeats, runtime_client
from sottovoce.protocol.flower.presence import message_arrived

_STAMP_POLL_SECONDS = 0.02
_RETRY_SECONDS = 1

Answer = Callable[[Message, Context], Message]


def answer_messages(socket: Path, answer: Answer, while_idle: Callable[[], None]) -> None:
    """Answer messages until SIGTERM. A round that has been charged is finished first, if there is time."""
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    arrived = message_arrived(socket)
    handled = 0
    while not stopping.is_set():
        latest = arrived.read()
        if latest == handled:
            while_idle()
            time.sleep(_STAMP_POLL_SECONDS)
            continue
        try:
            _answer_one(socket, answer)
            handled = latest
        except (httpx.HTTPError, ObjectPushError):
            # The SuperNode has restarted. The coordinator asks again, and gets the stored reply.
            time.sleep(_RETRY_SECONDS)
            while_idle()


def _answer_one(socket: Path, answer: Answer) -> None:
    with runtime_client(socket) as node:
        token = node.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])).token
    if not token:
        return
    with runtime_client(socket, token) as task:
        with heartbeats(task):
            message, context, _, _ = pull_task_input(task)
            push_message(task, answer(message, context), context)
        push_task_output(task, None, "completed", "")
