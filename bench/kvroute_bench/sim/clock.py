"""Virtual time, in seconds. Calls that are due together run in the order they were asked for."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import TypeVarTuple

Args = TypeVarTuple("Args")

# One way between two processes, over HTTP or the bus.
HOP_S = 0.0005


class Clock:
    def __init__(self, now: float) -> None:
        self.now = now
        # Nothing happens before this, so repeating calls skip to just short of it.
        self.quiet_until = now
        self._due: list[tuple[float, int, Callable[..., object], tuple[object, ...]]] = []
        self._order = count()

    def at(self, time: float, call: Callable[[*Args], object], *args: *Args) -> None:
        heapq.heappush(self._due, (time, next(self._order), call, args))

    def send(self, call: Callable[[*Args], object], *args: *Args) -> None:
        """Makes the call in another process."""
        self.at(self.now + HOP_S, call, *args)

    def repeat(self, period_s: float, call: Callable[[], bool]) -> None:
        """Calls now, and again for as long as the call returns True."""
        if call():
            next_at = max(self.now + period_s, self.quiet_until - period_s)
            self.at(next_at, self.repeat, period_s, call)

    def run(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            self.now, _, call, args = heapq.heappop(self._due)
            call(*args)
