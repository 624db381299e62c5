"""Calls that are due at a time, for code that has no clock of its own."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

AtTime = Callable[[float], None]


@dataclass(slots=True)
class Timer:
    call: AtTime | None

    def cancel(self) -> None:
        """Also lets go of whatever the call holds."""
        self.call = None


class Timers:
    def __init__(self) -> None:
        self._due: list[tuple[float, int, Timer]] = []
        self._numbers = count()

    def at(self, time: float, call: AtTime) -> Timer:
        timer = Timer(call)
        heapq.heappush(self._due, (time, next(self._numbers), timer))
        return timer

    def run(self, now: float) -> None:
        while self._due and self._due[0][0] <= now:
            if call := heapq.heappop(self._due)[2].call:
                call(now)
