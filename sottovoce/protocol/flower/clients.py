"""Flower's clients of its Control and Runtime APIs, on a Unix socket."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from flwr.proto.runtime_pb2 import SendTaskHeartbeatRequest
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, RuntimeVersionHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClient, ProtobufClientInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from sottovoce.protocol.flower.sockets import URL, http_client


def control_client(socket: Path) -> ControlHttpClient:
    """Return a client that can register nodes, and start and stop runs."""
    client = ControlHttpClient(URL, verify=False)
    _redirect(client, socket)
    return client


def runtime_client(socket: Path, token: str | None = None) -> RuntimeHttpClient:
    """Return a client that can acquire a task or, with that task's token, carry it out."""
    interceptors: list[ProtobufClientInterceptor] = [
        RuntimeVersionHttpInterceptor(component_name="sottovoce")
    ]
    if token:
        interceptors.append(RuntimeTokenHttpInterceptor(token))
    client = RuntimeHttpClient(URL, interceptors=interceptors, verify=False)
    _redirect(client, socket)
    return client


@contextmanager
def heartbeats(task: RuntimeHttpClient) -> Iterator[None]:
    """Tell Flower that a task is alive, for as long as the block runs."""

    def send() -> bool:
        with suppress(httpx.HTTPError):  # the task's own next call fails too, and is handled
            task.SendTaskHeartbeat(SendTaskHeartbeatRequest())
        return True

    sender = HeartbeatSender(send)
    sender.start()
    try:
        yield
    finally:
        sender.stop()


def _redirect(client: ProtobufClient, socket: Path) -> None:
    client._client.close()
    client._client = http_client(socket)
