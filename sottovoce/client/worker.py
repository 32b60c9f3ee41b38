"""The long-lived process that answers a SuperNode's messages with the installed ClientApp.

It stands in for Flower's SuperExec, which would start a process for each message and run whatever app the
coordinator had sent.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

import httpx
from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore import interceptors
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from sottovoce.client import SITE_LOG
from sottovoce.client.deployed_app import DeployedSite
from sottovoce.protocol.messages import Refusal

_BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.1, 1.0
_BUSY_SECONDS = 10  # after a message, the next is likely soon


def serve(site: str, corpus: str, port: str, secret: str, *plugins: str) -> None:
    """Be a site's worker. It downloads nothing: any model was fetched when its study was approved."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["SOTTOVOCE_NO_PICKLES"] = "1"
    if plugins:
        from sottovoce.methods.objective import load_plugins  # it brings torch with it

        load_plugins(plugins)
    deployed = DeployedSite(Path(site), Path(corpus))
    work(deployed.app, int(port), secret, deployed.while_idle)


def work(app: ClientApp, port: int, secret: str, while_idle: Callable[[], None] = lambda: None) -> None:
    """Answer messages until SIGTERM. A round that has been charged is finished first, if there is time."""
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    proof = interceptors.SuperExecAuthHttpInterceptor(
        master_secret=Path(secret).read_bytes(),
        protected_methods={"/flwr.proto.Runtime/AcquireTask"},
    )
    busy_until = 0.0
    with _client(port, proof) as node:
        while not stopping.is_set():
            if token := _next_task(node):
                try:
                    _serve(app, port, token)
                except httpx.HTTPError:  # the supervisor restarts both, and the coordinator asks again
                    return
                busy_until = time.monotonic() + _BUSY_SECONDS
            else:
                while_idle()
            time.sleep(_BUSY_POLL_SECONDS if time.monotonic() < busy_until else _IDLE_POLL_SECONDS)


def _next_task(node: RuntimeHttpClient) -> str:
    try:
        return node.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])).token
    except httpx.TransportError:  # it is still starting
        return ""


def _serve(app: ClientApp, port: int, token: str) -> None:
    with _client(port, interceptors.RuntimeTokenHttpInterceptor(token)) as task:
        heart = HeartbeatSender(make_task_heartbeat_fn_http(task))
        heart.start()
        try:
            message, context, _, _ = pull_task_input(task)
            push_message(task, _answer(app, message, context), context)
        finally:
            heart.stop()
        push_task_output(task, None, "completed", "")


def _answer(app: ClientApp, message: Message, context: Context) -> Message:
    try:
        return app(message, context)
    except Exception:  # such as a kind of message that the app does not have
        SITE_LOG.exception("A message could not be answered")
        return Message(Error(int(Refusal.SITE_ERROR), Refusal.SITE_ERROR.name), reply_to=message)


def _client(port: int, proof: object) -> RuntimeHttpClient:
    version = interceptors.RuntimeVersionHttpInterceptor(component_name="sottovoce")
    # The SuperNode is on loopback, without TLS. Loading the usual authorities would slow every round.
    return RuntimeHttpClient(f"http://127.0.0.1:{port}", interceptors=[version, proof], verify=False)  # type: ignore[list-item]
