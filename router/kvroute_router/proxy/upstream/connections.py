"""Connections to engines: kept alive, and parsed by llhttp.

Bytes go from the socket to a reader by plain calls. There is no task, queue or timer in between,
because this runs once for every token.
"""

import asyncio
from collections import deque
from functools import partial
from typing import Protocol, cast

import httptools
from yarl import URL

from kvroute_router.base.errors import EngineFailure, EngineGarbled

Headers = list[tuple[bytes, bytes]]

MAX_HEAD_BYTES = 64 * 1024
# Copying this much is cheaper than a write of two buffers.
_COPIED_BODY_BYTES = 16 * 1024
# An event's end and then a chunk's. No other part of the framing can end so.
_EVENT_CHUNK_END = b"\n\n\r\n"
# The first line of a chunk, by the chunk's whole length.
_SIZE_LINES = {len(line := b"%x\r\n" % size) + size + 2: line for size in range(2, 4096)}


class StaleConnection(EngineFailure):
    """The engine closed an idle connection just as it was reused, which is no fault of its own."""


class Reader(Protocol):
    def on_head(self, status: int, headers: Headers) -> None:
        """Header names are in lower case."""

    def on_body(self, data: bytes, last: bool) -> None: ...

    def on_chunk(self, chunk: bytes) -> bool:
        """Offers one whole HTTP chunk that ends an event, still framed. False declines it."""

    def fail(self, failure: EngineFailure) -> None: ...


class EngineConnection(asyncio.Protocol):
    """Carries one request at a time. Its reader hears of the reply's end or of a failure, once."""

    transport: asyncio.Transport

    def __init__(self, origin: "Origin") -> None:
        self.idle_since = 0.0
        self._origin = origin
        self._reader: Reader | None = None
        self._requests = 0
        self._headers: Headers = []
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self.on_chunk_complete = partial(self._parts.append, b"")
        self._parser = httptools.HttpResponseParser(self)

    def send(self, head: bytes, body: bytes, reader: Reader) -> None:
        self._reader = reader
        self._requests += 1
        self._status = self._head_bytes = 0
        self._in_body = self._ended = self._reusable = self._is_between_chunks = False
        if len(body) <= _COPIED_BODY_BYTES:
            self.transport.write(head + body)
        else:
            self.transport.writelines((head, body))

    def abort(self) -> None:
        """Closes the connection, which makes the engine drop the request."""
        self._reader = None
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        reader = self._reader
        if reader is None:
            return self.abort()
        ends_event = data.endswith(_EVENT_CHUNK_END)
        # Nearly every read of a stream is one token's chunk, which the parser need never see.
        if ends_event and self._is_between_chunks:
            line = _SIZE_LINES.get(len(data))
            if line and data.startswith(line) and reader.on_chunk(data):
                return None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._reusable = False
            if not self._ended:
                return self._fail(EngineGarbled("sent a malformed reply"))
        if not self._in_body and not self._pass_head(reader, len(data)):
            return None
        self._is_between_chunks = ends_event and self._parts[-1:] == [b""]
        body = b"".join(self._parts)
        self._parts.clear()
        if self._ended:
            self._release()
        return reader.on_body(body, self._ended)

    def connection_lost(self, exc: Exception | None) -> None:
        # The parser refers back to this object, and would keep it until the next collection.
        del self._parser
        reader = self._reader
        if reader is None:
            return
        if self._in_body and exc is None and self._ends_at_close():
            self._reader = None
            reader.on_body(b"", True)
        else:
            stale = self._requests > 1 and not self._head_bytes
            kind = StaleConnection if stale else EngineFailure
            self._fail(kind("closed the connection before its reply ended"))

    def on_message_begin(self) -> None:
        if self._ended:
            raise httptools.HttpParserError("a second reply to one request")
        self._headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        # Later ones are trailers.
        if not self._status:
            self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._status = status

    def on_message_complete(self) -> None:
        if self._status:
            self._ended = True
            self._reusable = self._parser.should_keep_alive()

    def _pass_head(self, reader: Reader, received: int) -> bool:
        self._head_bytes += received
        if self._status:
            self._in_body = True
            reader.on_head(self._status, self._headers)
        elif self._head_bytes > MAX_HEAD_BYTES:
            self._fail(EngineGarbled("sent too many bytes of headers"))
        return self._in_body

    def _ends_at_close(self) -> bool:
        return all(
            name not in (b"content-length", b"transfer-encoding") for name, _ in self._headers
        )

    def _release(self) -> None:
        self._reader = None
        # An engine may answer before it has read the whole request.
        if (
            self._reusable
            and not self._origin.retired
            and not self.transport.get_write_buffer_size()
        ):
            self._origin.keep(self)
        else:
            self.transport.abort()

    def _fail(self, failure: EngineFailure) -> None:
        reader = self._reader
        self.abort()
        if reader is not None:
            reader.fail(failure)


class Origin:
    """One engine's address and its idle connections, oldest first."""

    def __init__(self, url: str) -> None:
        self.url = URL(url)
        self.host = self.url.host_port_subcomponent or ""
        self.host_header = self.host.encode()
        self.path_prefix = self.url.raw_path.rstrip("/").encode()
        self._idle: deque[EngineConnection] = deque()
        self._loop = asyncio.get_running_loop()
        self.last_used = self._loop.time()
        # Once the pool has forgotten an origin, nothing would close a connection kept here.
        self.retired = False

    def keep(self, connection: EngineConnection) -> None:
        connection.idle_since = self.last_used = self._loop.time()
        # A slow client may have had it paused.
        connection.transport.resume_reading()
        self._idle.append(connection)

    def take_idle(self) -> EngineConnection | None:
        while self._idle:
            connection = self._idle.pop()
            if not connection.transport.is_closing():
                return connection
        return None

    def close_idle(self, before: float) -> None:
        while self._idle and self._idle[0].idle_since < before:
            self._idle.popleft().transport.close()
