"""Opens connections to engines, unlimited in number, and closes those left idle."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator
from functools import cached_property
from pathlib import Path

from kvroute_common.errors import UserError, system_cause
from kvroute_router.base.errors import ApiError, EngineUnreachable
from kvroute_router.base.faults import is_own_limit
from kvroute_router.proxy.upstream.connections import EngineConnection, Origin

# Engines close an idle connection after five seconds.
IDLE_SECONDS = 4.0


class ConnectionPool:
    def __init__(self, connect_timeout_seconds: float, engine_ca: Path | None) -> None:
        self._connect_timeout_seconds = connect_timeout_seconds
        self._origins: dict[str, Origin] = {}
        self._seconds_left: dict[asyncio.Timeout, float] = {}
        if engine_ca:
            try:
                self._tls = ssl.create_default_context(cafile=engine_ca)
            except OSError as error:
                raise UserError(f"{engine_ca} is not a file of PEM certificates") from error

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def origin(self, url: str) -> Origin:
        origin = self._origins.get(url)
        if origin is None:
            try:
                origin = self._origins[url] = Origin(url)
            except ValueError:
                raise EngineUnreachable("has an invalid URL") from None
        return origin

    async def connect(self, origin: Origin) -> EngineConnection:
        url = origin.url
        try:
            async with self._connect_timeout():
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: EngineConnection(origin),
                    url.raw_host or "",
                    url.port or 0,
                    ssl=self._tls if url.scheme == "https" else None,
                )
        except TimeoutError:
            raise EngineUnreachable("did not accept a connection in time") from None
        except ssl.SSLError as error:
            raise EngineUnreachable(f"failed the TLS handshake: {error.reason}") from None
        except (OSError, UnicodeError) as error:
            cause = system_cause(error) or "no such address"
            if is_own_limit(error):
                message = f"The router cannot open another connection: {cause}."
                raise ApiError(503, "too_many_connections", message, {"retry-after": "1"}) from None
            raise EngineUnreachable(f"cannot be reached: {cause}") from None
        if connection.transport.is_closing():
            raise EngineUnreachable("closed the connection at once")
        return connection

    @contextlib.asynccontextmanager
    async def _connect_timeout(self) -> AsyncIterator[None]:
        async with asyncio.timeout(None) as timeout:
            self._seconds_left[timeout] = self._connect_timeout_seconds
            try:
                yield
            finally:
                self._seconds_left.pop(timeout, None)

    def age_connects(self, seconds: float) -> None:
        """Timeouts count checks and not the clock, so that a starved router blames no engine."""
        for timeout, left in list(self._seconds_left.items()):
            self._seconds_left[timeout] = left - seconds
            if left <= 0:
                del self._seconds_left[timeout]
                timeout.reschedule(0)

    def close_idle(self, now: float) -> None:
        for url, origin in list(self._origins.items()):
            origin.close_idle(before=now - IDLE_SECONDS)
            if origin.last_used < now - 2 * IDLE_SECONDS:
                self._origins.pop(url).retired = True
