"""The way from a site to a gateway."""

import base64
import socket
import threading

import pytest

from sottovoce.net.pki.certificates import Authority
from sottovoce.protocol.route import Route, RouteError

AUTHORITY = Authority.create("test").certificate


def test_a_proxy_gets_an_ipv6_host_in_brackets_and_a_password_as_typed():
    asked = []
    with socket.create_server(("127.0.0.1", 0)) as proxy:

        def refuse():
            with proxy.accept()[0] as caller:
                asked.append(caller.recv(4096))

        threading.Thread(target=refuse, daemon=True).start()
        through = f"me:p#s/s@127.0.0.1:{proxy.getsockname()[1]}"
        with pytest.raises(RouteError):
            Route(host="::1", port=8443, authority=AUTHORITY.decode(), proxy=through).fetch("/")
    assert asked[0].startswith(b"CONNECT [::1]:8443 ") and base64.b64encode(b"me:p#s/s") in asked[0]
