"""Flower's clients of its Control and Runtime APIs, on a Unix socket."""

from pathlib import Path

from flwr.supercore.control import ControlHttpClient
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


def _redirect(client: ProtobufClient, socket: Path) -> None:
    client._client.close()
    client._client = http_client(socket)
