"""Tells other routers what each key has used here, and hears the same from them."""

import asyncio
import contextlib
import time

from kvroute_common.bus import Bus, BusError
from kvroute_common.subjects import KEY_RATES
from kvroute_router.requests.rates import HELLO_SECONDS
from kvroute_router.requests.usage import Usage

# A busy router sends one message for all the requests in this time.
MIN_GAP_SECONDS = 0.01


async def share_rates(usage: Usage, bus: Bus) -> None:
    """Runs until cancelled."""

    def on_news(payload: bytes) -> None:
        usage.limits.on_news(payload, time.monotonic())
        if usage.limits.has_news:
            usage.changed.set()

    await bus.subscribe(KEY_RATES, on_news)
    while True:
        usage.changed.clear()
        # The bus logs its own outages, and everything is sent again before long.
        with contextlib.suppress(BusError):
            for payload in usage.limits.news(time.monotonic()):
                await bus.publish(KEY_RATES, payload)
        await asyncio.sleep(MIN_GAP_SECONDS)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HELLO_SECONDS if bus.connected else HELLO_SECONDS / 20):
                await usage.changed.wait()
