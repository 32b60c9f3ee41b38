"""An HTTPS proxy to one test gateway. It can go silent, and it keeps every request that passes.

It reads them by ending TLS itself, with the test coordinator's own certificate.
"""

import asyncio
import ssl
import threading
from contextlib import suppress

import h11


class Proxy:
    def __init__(self, folder):
        self._folder, self._route = folder, folder.route()
        self._streams, self.targets, self.silent = [], set(), False
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)

    def requests(self):
        """Yield the path, the headers and the body of each whole request so far."""
        for stream in list(self._streams):
            rest = bytes(stream)
            while rest:
                parser, body = h11.Connection(h11.SERVER), b""
                parser.receive_data(rest)
                head = event = parser.next_event()
                while event is not h11.NEED_DATA and not isinstance(event, h11.EndOfMessage):
                    body += event.data if isinstance(event, h11.Data) else b""
                    event = parser.next_event()
                if event is h11.NEED_DATA:
                    break
                yield head.target.decode(), {name.decode() for name, _ in head.headers}, body
                rest = parser.trailing_data[0]

    async def _serve(self, reader, writer):
        with suppress(OSError, EOFError):
            target = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
            self.targets.add(target)
            if target == self._route.address and not await self._swallowed():
                await self._tunnel(reader, writer)
        writer.transport.abort()

    async def _tunnel(self, reader, writer):
        inward = ssl.create_default_context(cadata=self._route.authority)
        far_reader, far_writer = await asyncio.open_connection(self._route.host, self._route.port, ssl=inward)
        outward = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        outward.load_cert_chain(self._folder.certificate)
        try:
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await writer.start_tls(outward)
            self._streams.append(sent := bytearray())
            pumps = [self._pump(reader, far_writer, sent), self._pump(far_reader, writer, bytearray())]
            _, other = await asyncio.wait(
                map(asyncio.create_task, pumps), return_when=asyncio.FIRST_COMPLETED
            )
            await self._swallowed()
            for task in other:
                task.cancel()
        finally:
            far_writer.transport.abort()

    async def _pump(self, reader, writer, record):
        with suppress(OSError):
            while (data := await reader.read(65536)) and not await self._swallowed():
                record += data
                writer.write(data)
                await writer.drain()

    async def _swallowed(self):
        """In a partition nothing arrives, not even the news that a connection has closed."""
        was_silent = self.silent
        while self.silent:
            await asyncio.sleep(0.05)
        return was_silent
