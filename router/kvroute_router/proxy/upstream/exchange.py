"""One request to one worker, with its reply read whole."""

import asyncio
import time
from typing import Any

from kvroute_common.engine_keys import REFUSED_STATUSES
from kvroute_router.base.errors import (
    EngineError,
    EngineFailure,
    EngineGarbled,
    EngineLocked,
    EngineTimeout,
)
from kvroute_router.base.limits import MAX_EVENT_BYTES
from kvroute_router.proxy.call import Call
from kvroute_router.proxy.headers import NOT_TO_CLIENT, copy, worker_line
from kvroute_router.proxy.settings import ProxySettings
from kvroute_router.proxy.upstream.connection_pool import ConnectionPool
from kvroute_router.proxy.upstream.connections import EngineConnection, Headers, StaleConnection
from kvroute_router.requests import replies
from kvroute_router.routing.lease import Lease
from kvroute_router.routing.routed import RoutedRequest

# An overloaded engine can miss health checks too. So requests leave a worker that is down only
# once it has sent nothing, to any of them, for this long.
DOWN_GRACE_SECONDS = 3.0
# Nothing checks the health of a worker that has left the pool.
DEPARTED_GRACE_SECONDS = 60.0


class _KeyRefused(Exception):
    """The same worker may take another of the router's keys."""


class Upstreams:
    """What all exchanges share. `check` stands in for a timer on each of them."""

    def __init__(self, settings: ProxySettings) -> None:
        self.settings = settings
        self.pool = ConnectionPool(settings.connect_timeout_seconds, settings.engine_ca)
        self.open: set[Exchange] = set()
        # Calls that asked for a stream, whether or not an engine has them yet.
        self.streams: set[Call] = set()

    def check(self, now: float) -> None:
        quiet, sending = [], set()
        for exchange in self.open:
            if exchange.is_flowing:
                exchange.is_flowing, exchange.quiet_since = False, now
                exchange.call.quiet_since = now
                sending.add(exchange.lease.worker)
            else:
                quiet.append(exchange)
        for exchange in quiet:
            exchange.check(now, exchange.lease.worker in sending)
        silent_since = now - self.settings.keep_alive_seconds
        for call in self.streams:
            if call.quiet_since <= silent_since:
                call.keep_alive(now)


class Exchange:
    def __init__(
        self, upstreams: Upstreams, call: Call, routed: RoutedRequest, lease: Lease
    ) -> None:
        self.call = call
        self.routed = routed
        self.lease = lease
        self.status = 0
        self.headers: Headers = []
        self.held = bytearray()
        # Set when output arrives, and cleared by the next check.
        self.is_flowing = False
        self.quiet_since = time.monotonic()
        self._upstreams = upstreams
        self._connection: EngineConnection | None = None
        self._done: asyncio.Future[None] | None = None
        self._down_since: float | None = None

    async def run(self, handoff: dict[str, Any]) -> None:
        """Raises EngineFailure. However it ends, the engine has stopped working on the request."""
        pool = self._upstreams.pool
        origin = pool.origin(self.lease.worker.url)
        connection = origin.take_idle()
        keys, refused = self._upstreams.settings.engine_keys, list[str]()
        key = keys.first(origin.host) if keys else None
        try:
            while True:
                self._connection = connection or await pool.connect(origin)
                self._done = asyncio.get_running_loop().create_future()
                self._upstreams.open.add(self)
                self._connection.send(*self.call.wire(self.lease, origin, handoff, key), self)
                if self.lease is self.routed.lease:
                    self.call.on_sent(self._connection.transport)
                self.routed.sent(self.lease, time.monotonic())
                try:
                    return await self._done
                except StaleConnection:
                    connection = None
                except _KeyRefused as refusal:
                    refused.append(key or "")
                    if not (key := keys.another(origin.host, refused)):
                        raise EngineLocked("refused the router's key") from refusal
                    connection = origin.take_idle()
                    self.held.clear()
        finally:
            self._upstreams.open.discard(self)
            self._done = None
            self.hang_up()

    @property
    def header_lines(self) -> bytes:
        return copy(self.headers, NOT_TO_CLIENT) + worker_line(self.lease.worker.id)

    def on_head(self, status: int, headers: Headers) -> None:
        self.status, self.headers = status, headers
        if status < 300:
            self.routed.accepted(self.lease, time.monotonic())

    def on_chunk(self, chunk: bytes) -> bool:
        return False

    def on_body(self, data: bytes, last: bool) -> None:
        self.held += data
        if not last:
            if len(self.held) > MAX_EVENT_BYTES:
                self.fail(EngineGarbled("sent a reply that is too large"))
            return
        self._connection = None
        if self.status in REFUSED_STATUSES and self._upstreams.settings.engine_keys:
            self.fail(_KeyRefused())
        elif self.status >= 400:
            self.fail(EngineError(self.status, self.header_lines, bytes(self.held)))
        elif self.status >= 300:
            self.fail(EngineGarbled(f"answered with status {self.status}"))
        else:
            body = bytes(self.held)
            self._on_whole_reply(replies.read(body), body)

    def fail(self, failure: Exception) -> None:
        self.hang_up()
        if self._done is not None and not self._done.done():
            self._done.set_exception(failure)

    def check(self, now: float, is_worker_sending: bool) -> None:
        """Gives up on an engine that has been quiet for too long, or is known to be down."""
        lease = self.lease
        is_down = lease.worker.is_down and not is_worker_sending
        self._down_since = (self._down_since or now) if is_down else None
        quiet_seconds = now - self.quiet_since
        patience_seconds, awaited = self._patience()
        if self._down_since and min(quiet_seconds, now - self._down_since) >= DOWN_GRACE_SECONDS:
            self.fail(EngineFailure("stopped answering"))
        elif lease.target.stalled_at > self.quiet_since:
            self.fail(EngineTimeout("stopped generating"))
        elif lease.target.is_removed and quiet_seconds > DEPARTED_GRACE_SECONDS:
            self.fail(EngineFailure("left the pool"))
        elif quiet_seconds > patience_seconds:
            self.fail(EngineTimeout(f"sent no {awaited} for {patience_seconds:g} seconds"))

    def _patience(self) -> tuple[float, str]:
        settings = self._upstreams.settings
        if self.call.route.is_streaming:
            return settings.first_token_timeout_seconds, "first token"
        return settings.reply_timeout_seconds, "reply"

    def _on_whole_reply(self, reply: replies.Event, body: bytes) -> None:
        self.routed.usage(self.lease, *reply.update(replies.TokenCounts()))
        if self.call.is_stored and reply.id:
            self.routed.stored_response(self.lease, reply.id, time.monotonic())
        self._finish()

    def _finish(self) -> None:
        self.hang_up()
        if self._done is not None and not self._done.done():
            self._done.set_result(None)

    def hang_up(self) -> None:
        if self._connection is not None:
            self._connection.abort()
            self._connection = None
