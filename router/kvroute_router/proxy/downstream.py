"""The client's side. aiohttp parses requests; replies are written straight to the socket."""

import asyncio
import logging
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, cast

from aiohttp import HttpVersion11, web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong

from kvroute_router.base.errors import ApiError
from kvroute_router.base.limits import CLIENT_KEEP_ALIVE_SECONDS, MAX_HEADER_BYTES, MAX_HEADERS
from kvroute_router.base.metrics import Metrics
from kvroute_router.proxy.settings import ProxySettings
from kvroute_router.requests.apis import api_of

log = logging.getLogger(__name__)

REFUSED_LINGER_SECONDS = 1.0
JSON_LINE = b"content-type: application/json\r\n"
_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
}


def _status_line(status: int) -> bytes:
    return _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status


def _error_lines(error: ApiError) -> bytes:
    return JSON_LINE + "".join(f"{k}: {v}\r\n" for k, v in error.headers.items()).encode()


def _last_reply(error: ApiError) -> bytes:
    body = error.body
    framing = b"connection: close\r\ncontent-length: %d\r\n\r\n" % len(body)
    return _status_line(error.status) + _error_lines(error) + framing + body


class ClientConnection(web.RequestHandler):
    """Adds to aiohttp's connection: deadlines without timers, and pausing of the engine's."""

    def __init__(self, listener: "Listener") -> None:
        super().__init__(
            listener,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=CLIENT_KEEP_ALIVE_SECONDS,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADERS,
        )
        self.listener = listener
        self.socket: asyncio.Transport
        # The engine's connection, while it feeds this one.
        self.source: asyncio.Transport | None = None
        self.is_new = self._receiving = True
        self.answered_at = 0.0
        # From a request's arrival until its reply has a status.
        self.awaits_status = False
        self._answering = False
        self._receiving_since: float | None = None
        self._stalled_since: float | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if not self.listener.turns_away(cast(asyncio.Transport, transport)):
            super().connection_made(transport)

    def begin_request(self) -> None:
        """Starts the clock for a request whose head came behind another one."""
        self._receiving = True

    def begin_answer(self) -> None:
        """The request has arrived whole, or will not be read any further."""
        self._answering = self.awaits_status = True
        self.is_new = self._receiving = False
        self._receiving_since = None

    def end_answer(self) -> None:
        self._answering = False
        self.answered_at = time.monotonic()

    def read_from(self, source: asyncio.Transport) -> None:
        self.source = source
        if self.writing_paused and not source.is_closing():
            source.pause_reading()

    @property
    def is_idle(self) -> bool:
        return not self._answering and not self._receiving

    @property
    def is_owed_nothing(self) -> bool:
        return (self.is_idle or self.is_new) and not self.socket.get_write_buffer_size()

    def check(self, now: float, settings: ProxySettings) -> None:
        """Closes the connection of a client that takes too long to send or to read."""
        if self.writing_paused:
            self._stalled_since = self._stalled_since or now
            if now - self._stalled_since > settings.idle_timeout_seconds:
                self.socket.abort()
        elif self._receiving and not self._answering:
            self._receiving_since = self._receiving_since or now
            if now - self._receiving_since <= (seconds := settings.upload_timeout_seconds):
                return
            if self.is_new:
                self.force_close()
            else:
                message = f"The request did not arrive within {seconds:g} seconds."
                self.refuse(ApiError(408, "upload_timeout", message))

    def refuse(self, error: ApiError) -> None:
        """Answers a request that no handler has answered, and closes."""
        self.listener.metrics.count_own_error(error.status, error.code)
        if not self.socket.is_closing():
            self.socket.write(_last_reply(error))
        self.force_close()

    def data_received(self, data: bytes) -> None:
        if data and not self._answering:
            self._receiving, self.is_new = True, False
        super().data_received(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.source is not None and not self.source.is_closing():
            self.source.pause_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stalled_since = None
        if self.source is not None and not self.source.is_closing():
            self.source.resume_reading()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        # aiohttp's own version logs the offending line, which may hold a key or a prompt.
        if not isinstance(exc, HttpProcessingError):
            log.error("a request failed in the router", exc_info=exc)
            self.socket.abort()
        elif isinstance(exc, LineTooLong) or "Too many headers" in exc.message:
            limits = f"{MAX_HEADERS} headers and {MAX_HEADER_BYTES} bytes a line"
            self.refuse(ApiError(431, "headers_too_large", f"The limits are {limits}."))
        else:
            self.refuse(ApiError(400, "invalid_http", "The request is not valid HTTP/1.x."))
        return _SENT_AND_CLOSING


class Listener(web.Server):
    """Makes client connections and counts them."""

    def __init__(
        self, handler: Callable[[web.BaseRequest], Any], metrics: Metrics, max_connections: int
    ) -> None:
        super().__init__(handler, handler_cancellation=True)
        self.metrics = metrics
        self.clients: set[ClientConnection] = set()
        self.draining = False
        self._max_connections = max_connections

    def __call__(self) -> ClientConnection:
        return ClientConnection(self)

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        assert isinstance(handler, ClientConnection)
        super().connection_made(handler, transport)
        handler.socket = transport
        self.clients.add(handler)

    def turns_away(self, transport: asyncio.Transport) -> bool:
        """Answers a new connection if there is no room for it."""
        if len(self.clients) < self._max_connections:
            return False
        message = f"The router already has {self._max_connections} connections."
        error = ApiError(503, "too_many_connections", message, {"retry-after": "1"})
        self.metrics.count_own_error(error.status, error.code)
        # Closing with the request unread would reset the connection, and lose the answer.
        transport.set_protocol(asyncio.Protocol())
        transport.write(_last_reply(error))
        if transport.can_write_eof():
            transport.write_eof()
        asyncio.get_running_loop().call_later(REFUSED_LINGER_SECONDS, transport.abort)
        return True

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        assert isinstance(handler, ClientConnection)
        super().connection_lost(handler, exc)
        self.clients.discard(handler)


class _Sent(web.StreamResponse):
    """Tells aiohttp that the reply is already out, and whether to keep the connection."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._keeps_alive = keep_alive

    @property
    def keep_alive(self) -> bool:
        return self._keeps_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


_SENT = _Sent(keep_alive=True)
_SENT_AND_CLOSING = _Sent(keep_alive=False)


class Response:
    """The reply to one request: either `send_whole`, or `begin` and then `send`."""

    def __init__(self, request: web.BaseRequest, request_id: str, more_lines: bytes = b"") -> None:
        assert isinstance(request.protocol, ClientConnection)
        self.connection = request.protocol
        self.status = 0
        self.ended = False
        self._socket = self.connection.socket
        self._request = request
        self._own_lines = b"x-request-id: %b\r\n%b" % (request_id.encode(), more_lines)
        self._chunked = request.version == HttpVersion11
        self._keep_alive = self._chunked and request.keep_alive
        self._head = b""

    def send_whole(self, status: int, header_lines: bytes, body: bytes) -> None:
        self._set_head(status, header_lines, b"content-length: %d\r\n" % len(body))
        self._chunked = False
        self.send(b"" if self._request.method == "HEAD" else body, last=True)

    def send_error(self, error: ApiError) -> None:
        body = api_of(self._request.rel_url.raw_path).error_body(error)
        self.send_whole(error.status, _error_lines(error), body)

    def show_life(self) -> None:
        """Sends what the client of a stream counts as life, and takes for no part of the answer."""
        self.send(api_of(self._request.rel_url.raw_path).sign_of_life(self._request.headers))

    def begin(self, status: int, header_lines: bytes) -> None:
        """The head goes out with the first `send`, in one write."""
        framing = b"transfer-encoding: chunked\r\n" if self._chunked else b""
        self._set_head(status, header_lines, framing)

    def send(self, data: bytes, last: bool = False) -> None:
        if self._chunked and data:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        if last:
            self.ended = True
            if self._chunked:
                data += b"0\r\n\r\n"
        if self._head:
            data, self._head = self._head + data, b""
        if not self._socket.is_closing():
            self._socket.write(data)

    def send_framed(self, chunk: bytes) -> None:
        """`send` for the middle of a reply, of one whole HTTP chunk."""
        if not self._socket.is_closing():
            self._socket.write(chunk if self._chunked else chunk.partition(b"\r\n")[2][:-2])

    def close(self) -> web.StreamResponse:
        """What the handler returns. A reply that did not end is cut off, for the client to see."""
        if not self.ended:
            self._socket.abort()
        if self._keep_alive and self.ended:
            self.connection.end_answer()
            return _SENT
        return _SENT_AND_CLOSING

    def _set_head(self, status: int, header_lines: bytes, framing: bytes) -> None:
        self.status = status
        self.connection.awaits_status = False
        if self.connection.listener.draining or not self._request.content.is_eof():
            self._keep_alive = False
        end = b"\r\n" if self._keep_alive else b"connection: close\r\n\r\n"
        self._head = b"".join((_status_line(status), header_lines, self._own_lines, framing, end))
