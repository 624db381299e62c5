"""A timeout that a router short of CPU does not hold against a worker."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from kvroute_router.workers.fleet import Fleet


@contextlib.asynccontextmanager
async def patience(fleet: Fleet, seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, but longer by however late the router runs meanwhile."""
    ends_at = time.monotonic() - fleet.lag_seconds + seconds

    async def expire() -> None:
        while (left := ends_at + fleet.lag_seconds - time.monotonic()) > 0:
            await asyncio.sleep(left)
        timeout.reschedule(0)

    async with asyncio.timeout(None) as timeout:
        expiry = asyncio.create_task(expire())
        try:
            yield
        finally:
            expiry.cancel()
