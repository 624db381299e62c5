"""Holds back one rank's load until it settles, but never for long."""

from math import inf

from kvroute_common.wire import Load

SETTLE_SECONDS = 0.001
MAX_WAIT_SECONDS = 0.02


class Debouncer:
    def __init__(self) -> None:
        self.due_at = inf
        self._latest = self._sent = Load()
        self._first_change_at = inf

    def update(self, load: Load, now: float) -> None:
        if load == Load():
            raise ValueError("a load needs at least one metric")
        if load == self._latest:
            return
        self._latest = load
        if load == self._sent:
            self.due_at = self._first_change_at = inf
            return
        self._first_change_at = min(self._first_change_at, now)
        self.due_at = min(now + SETTLE_SECONDS, self._first_change_at + MAX_WAIT_SECONDS)

    def poll(self, now: float) -> Load | None:
        if now < self.due_at:
            return None
        self.due_at = self._first_change_at = inf
        self._sent = self._latest
        return self._sent
