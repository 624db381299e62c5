"""Starts the public port, keeps its deadlines, and drains it."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from aiohttp import web

from kvroute_common.errors import UserError
from kvroute_common.serving import listen, raise_file_limit
from kvroute_router.base.body_budget import BodyBudget
from kvroute_router.base.errors import ApiError
from kvroute_router.proxy.credentials import Credentials
from kvroute_router.proxy.downstream import Listener
from kvroute_router.proxy.handler import Handler
from kvroute_router.proxy.settings import ProxySettings
from kvroute_router.proxy.upstream.exchange import Upstreams
from kvroute_router.requests.director import Director

if TYPE_CHECKING:
    from kvroute_router.proxy.tracing import Tracing

log = logging.getLogger(__name__)

CHECK_SECONDS = 0.25
# Thousands of connections are checked less often, so that quiet streams cost next to nothing.
_CLIENTS_CHECKED_PER_SECOND = 1000
_MAX_CHECK_SECONDS = 2.0
_DRAIN_POLL_SECONDS = 0.02
# A client whose reply promised keep-alive may send its next request at once.
_REUSE_SECONDS = 1.0
# For the error events of requests that outlast the drain to reach their clients.
_LAST_WORDS_SECONDS = 0.5


class PublicServer:
    """The constructor raises UserError for settings that cannot be used."""

    def __init__(
        self, settings: ProxySettings, director: Director, is_ready: Callable[[], bool]
    ) -> None:
        self.budget = BodyBudget(settings.max_body_bytes, settings.max_buffered_bytes)
        self._settings = settings
        self._metrics = director.table.metrics
        self.credentials = Credentials(settings)
        self._upstreams = Upstreams(settings)
        self._tracing = _start_tracing(settings.otlp_endpoint) if settings.otlp_endpoint else None
        self._handler = Handler(
            self._upstreams, self.credentials, director, self.budget, is_ready, self._tracing
        )
        self._listener: Listener | None = None
        self._reuse_seconds = _REUSE_SECONDS
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, host: str, port: int) -> int:
        """Returns the port, which the kernel picks if given 0."""
        # A request takes two descriptors. The bus, health checks and idle connections need some.
        room = raise_file_limit() * 7 // 16
        if room < (wanted := self._settings.max_connections):
            log.info("the limit on open files leaves room for %d connections", room)
        listener = Listener(self._handler.handle, self._metrics, min(room, wanted))
        self._runner = web.ServerRunner(listener, shutdown_timeout=_LAST_WORDS_SECONDS)
        port = await listen(self._runner, host, port, self.credentials.server_tls())
        self._listener = listener
        jobs = (self._keep_deadlines(listener), self.credentials.keep_fresh())
        self._tasks = [asyncio.create_task(job) for job in jobs]
        return port

    def end_keep_alive(self, linger_seconds: float = 0.0) -> None:
        """Replies say `connection: close` from now on, so that busy clients move elsewhere.

        A client that reuses a connection within `linger_seconds` never finds it closing.
        """
        self._reuse_seconds = _REUSE_SECONDS + linger_seconds
        if self._listener is not None:
            self._listener.draining = True

    async def close(self) -> None:
        """Stops accepting, and gives open requests `drain_seconds` to finish."""
        listener, self._listener = self._listener, None
        if listener is None:
            return
        try:
            for site in self._runner.sites:
                await site.stop()
            listener.draining = True
            if not await _drained(listener, self._settings.drain_seconds, self._reuse_seconds):
                await self._give_up(listener)
        finally:
            for client in list(listener.clients):
                client.socket.abort()
            for task in self._tasks:
                task.cancel()
            await self._runner.cleanup()
            self._upstreams.pool.close_idle(math.inf)
        if self._tracing is not None:
            await asyncio.to_thread(self._tracing.close)

    async def _give_up(self, listener: Listener) -> None:
        log.warning("closing %d connections that are still busy", len(listener.clients))
        error = partial(ApiError, 503, "shutting_down", "The router is shutting down.")
        for exchange in list(self._upstreams.open):
            exchange.fail(error())
        await _drained(listener, _LAST_WORDS_SECONDS, self._reuse_seconds)
        # These are with no engine: they wait in the queue, or for their tokens.
        for call in self._upstreams.streams:
            if call.is_stream:
                call.send_error(error())
        for client in list(listener.clients):
            if client.awaits_status:
                client.refuse(error())

    async def _keep_deadlines(self, listener: Listener) -> None:
        loop, checked_at = asyncio.get_running_loop(), -math.inf
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            now = time.monotonic()
            self._upstreams.pool.age_connects(CHECK_SECONDS)
            self._upstreams.pool.close_idle(loop.time())
            gap_seconds = len(listener.clients) / _CLIENTS_CHECKED_PER_SECOND
            if now - checked_at < min(gap_seconds, _MAX_CHECK_SECONDS):
                continue
            checked_at = now
            self._upstreams.check(now)
            for client in list(listener.clients):
                client.check(now, self._settings)


def _start_tracing(endpoint: str) -> "Tracing":
    try:
        from kvroute_router.proxy.tracing import Tracing
    except ImportError as error:
        raise UserError("--otlp-endpoint needs `pip install kvroute[otel]`") from error
    return Tracing(endpoint)


async def _drained(listener: Listener, seconds: float, reuse_seconds: float) -> bool:
    started_at = time.monotonic()
    while listener.clients:
        # A connection that was only just accepted has its request on the way.
        await asyncio.sleep(_DRAIN_POLL_SECONDS)
        waited_seconds = time.monotonic() - started_at
        for client in list(listener.clients):
            is_unused = client.is_idle and time.monotonic() - client.answered_at > reuse_seconds
            if is_unused or (client.is_new and waited_seconds > CHECK_SECONDS):
                client.force_close()
        if waited_seconds > seconds:
            return all(client.is_owed_nothing for client in listener.clients)
    return True
