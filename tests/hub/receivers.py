"""A real mail server and a real webhook, on loopback."""

import email
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller

from sottovoce.net.supervision import free_port


class Mailbox:
    """It can be stopped and started again on its port. It refuses mail for anyone in ``unknown``."""

    def __init__(self):
        self.port, self.messages, self.unknown, self._server = free_port(), [], set(), None
        self.url = f"mailto://127.0.0.1:{self.port}?from=hub@clinic.example&to=ward@clinic.example"
        self.start()

    def start(self):
        self._server = Controller(self, "127.0.0.1", self.port, server_hostname="mail", ready_timeout=60)
        self._server.start()

    def stop(self):
        if self._server:
            self._server.stop()
            self._server = None

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.unknown:
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        message.recipients = envelope.rcpt_tos
        self.messages.append(message)
        return "250 OK"

    def titles(self):
        return [message["subject"] for message in self.messages]


class Webhook:
    """It answers with ``status``, and not before ``awake`` is set."""

    def __init__(self):
        self.messages, self.status, self.awake, hook = [], 200, threading.Event(), self
        self.awake.set()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["content-length"])))
                hook.awake.wait(60)
                if hook.status == 200:
                    hook.messages.append(body | {"path": self.path})
                self.send_response(hook.status)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/hook?key=s3cret&rto=1"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self.awake.set()
        self._server.shutdown()
        self._server.server_close()

    def titles(self):
        return [message["title"] for message in self.messages]
