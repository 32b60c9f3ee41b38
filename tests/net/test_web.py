import socket
import threading
from contextlib import ExitStack

import httpx
from starlette.responses import PlainTextResponse

from sottovoce.net.web import web_server


def test_a_caller_past_the_connection_limit_is_refused_at_once():
    server = web_server(PlainTextResponse("here"), connections=4, log_level="error")
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        host, port = listener.getsockname()
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        client = stack.enter_context(
            httpx.Client(base_url=f"http://{host}:{port}", trust_env=False, timeout=60)
        )
        assert client.get("/").text == "here"
        for _ in range(4):
            stack.enter_context(socket.create_connection((host, port)))
        assert httpx.get(client.base_url, trust_env=False, timeout=60).status_code == 503
