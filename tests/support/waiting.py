"""Waiting on a condition, with a message when it never holds."""

import asyncio
import inspect
import time

import aiohttp


async def until(condition, what, timeout=30.0):
    """Returns the first true value of `condition`, sync or async. Refused connections are false."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            value = condition()
            if inspect.isawaitable(value):
                value = await value
        except (ConnectionError, aiohttp.ClientConnectionError) as error:
            value, last = None, error
        else:
            last = value
        if value:
            return value
        assert time.monotonic() < deadline, f"timed out waiting for {what}; last saw {last!r}"
        await asyncio.sleep(0.02)
