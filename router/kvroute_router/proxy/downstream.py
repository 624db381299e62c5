"""Clients' connections: their deadlines and their number. aiohttp parses the requests."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, cast

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong

from kvroute_router.base.errors import ApiError
from kvroute_router.base.limits import CLIENT_KEEP_ALIVE_SECONDS, MAX_HEADER_BYTES, MAX_HEADERS
from kvroute_router.base.metrics import Metrics
from kvroute_router.proxy.headers import error_lines, status_line
from kvroute_router.proxy.settings import ProxySettings

log = logging.getLogger(__name__)

REFUSED_LINGER_SECONDS = 1.0


def _last_reply(error: ApiError) -> bytes:
    body = error.body
    framing = b"connection: close\r\ncontent-length: %d\r\n\r\n" % len(body)
    return status_line(error.status) + error_lines(error) + framing + body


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
        return SENT_AND_CLOSING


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


SENT = _Sent(keep_alive=True)
SENT_AND_CLOSING = _Sent(keep_alive=False)
