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
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from sottovoce.protocol.flower.clients import runtime_client

_BUSY_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 1.0
_BUSY_SECONDS = 10  # after a message, the next is likely soon

Answer = Callable[[Message, Context], Message]


def answer_messages(socket: Path, answer: Answer, while_idle: Callable[[], None]) -> None:
    """Answer messages until SIGTERM. A round that has been charged is finished first, if there is time."""
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    busy_until = 0.0
    with runtime_client(socket) as node:
        while not stopping.is_set():
            token = _next_task(node)
            if token:
                try:
                    _carry_out(socket, token, answer)
                except httpx.HTTPError:  # the supervisor restarts both, and the coordinator asks again
                    return
                busy_until = time.monotonic() + _BUSY_SECONDS
            else:
                while_idle()
            time.sleep(_BUSY_POLL_SECONDS if time.monotonic() < busy_until else _IDLE_POLL_SECONDS)


def _next_task(node: RuntimeHttpClient) -> str:
    """Return the token of a waiting message, or nothing."""
    try:
        return node.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])).token
    except httpx.TransportError:  # the SuperNode is still starting
        return ""


def _carry_out(socket: Path, token: str, answer: Answer) -> None:
    with runtime_client(socket, token) as task:
        heartbeats = HeartbeatSender(make_task_heartbeat_fn_http(task))
        heartbeats.start()
        try:
            message, context, _, _ = pull_task_input(task)
            push_message(task, answer(message, context), context)
        finally:
            heartbeats.stop()
        push_task_output(task, None, "completed", "")
