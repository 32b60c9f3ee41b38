"""A real mail server and a real webhook, on loopback."""

import asyncio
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
        self.seconds = 0  # that it takes to accept a message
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
        await asyncio.sleep(self.seconds)
        return "250 OK"

    def titles(self):
        return [message["subject"] for message in self.messages]


class Webhook:
    """It answers with ``status``, and not before ``awake`` is set. ``answer`` may choose by the message."""

    def __init__(self, tls=None):
        self.messages, self.calls, self.status, self.awake, hook = [], [], 200, threading.Event(), self
        self.answer = lambda message: self.status
        self.awake.set()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                sent = self.rfile.read(int(self.headers.get("content-length", 0)))
                message = json.loads(sent or "{}") | {"path": self.path}
                hook.calls.append((message, self.headers))
                hook.awake.wait(60)
                status = hook.answer(message)
                if status == 200:
                    hook.messages.append(message)
                self.send_response(status)
                self.send_header("content-length", "2")
                self.end_headers()
                self.wfile.write(b"ok")

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self._server.request_queue_size = 64
        self._server.server_bind()
        self._server.server_activate()
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.origin}/hook?key=s3cret&rto=1"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self.awake.set()
        self._server.shutdown()
        self._server.server_close()

    def titles(self):
        return [message["title"] for message in self.messages]
