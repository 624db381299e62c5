"""Virtual time."""

import heapq
from itertools import count


class Clock:
    def __init__(self):
        self.now = 1000.0
        self._calls = []
        self._order = count()

    def at(self, time, call, *arguments):
        heapq.heappush(self._calls, (max(time, self.now), next(self._order), call, arguments))

    def after(self, seconds, call, *arguments):
        self.at(self.now + seconds, call, *arguments)

    def run_until(self, time):
        calls = self._calls
        while calls and calls[0][0] <= time:
            self.now, _, call, arguments = heapq.heappop(calls)
            call(*arguments)
        self.now = time
