"""The models that need reconciling."""

import asyncio
from collections.abc import Awaitable, Callable

from kvroute_operator.runtime.store import Key

MAX_BACKOFF_SECONDS = 30


class WorkQueue:
    """Holds each model at most once, and never hands one to two workers."""

    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._marked: set[Key] = set()
        self._running: set[Key] = set()
        self._retries: dict[Key, tuple[float, asyncio.TimerHandle]] = {}

    def mark(self, key: Key) -> None:
        if key not in self._marked and key not in self._running:
            self._ready.put_nowait(key)
        self._marked.add(key)

    async def work(self, reconcile: Callable[[Key], Awaitable[bool]]) -> None:
        """A model for which `reconcile` returns False is tried again, ever more slowly."""
        while True:
            key = await self._ready.get()
            self._marked.remove(key)
            self._running.add(key)
            succeeded = await reconcile(key)
            self._running.remove(key)
            delay, timer = self._retries.pop(key, (0.5, None))
            if timer:
                timer.cancel()
            if not succeeded:
                delay = min(2 * delay, MAX_BACKOFF_SECONDS)
                self._retries[key] = (
                    delay,
                    asyncio.get_running_loop().call_later(delay, self.mark, key),
                )
            if key in self._marked:
                self._ready.put_nowait(key)
            # A reconcile with nothing to write never waits, and would keep the loop to itself.
            await asyncio.sleep(0)
