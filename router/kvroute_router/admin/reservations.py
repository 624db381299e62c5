"""Leases held for a gateway that does its own proxying. One that is abandoned expires."""

import secrets
from collections import OrderedDict

from kvroute_router.base.metrics import Outcome
from kvroute_router.routing.core import Assignment

MAX_RESERVATIONS = 20_000


class Reservations:
    """Any call about a reservation renews it for `lifetime_seconds`."""

    def __init__(self, lifetime_seconds: float) -> None:
        self.lifetime_seconds = lifetime_seconds
        self._open: OrderedDict[str, tuple[Assignment, float]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._open)

    @property
    def is_full(self) -> bool:
        return len(self._open) >= MAX_RESERVATIONS

    def add(self, assignment: Assignment, now: float) -> str:
        name = secrets.token_hex(12)
        self._open[name] = (assignment, now + self.lifetime_seconds)
        return name

    def renew(self, name: str, now: float) -> Assignment | None:
        if name not in self._open:
            return None
        assignment = self._open.pop(name)[0]
        self._open[name] = (assignment, now + self.lifetime_seconds)
        return assignment

    def first_token(self, name: str, now: float) -> bool:
        if assignment := self.renew(name, now):
            assignment.lease.accepted(now)
            assignment.lease.first_token(now)
        return assignment is not None

    def free(self, name: str, outcome: Outcome, now: float) -> bool:
        found = self._open.pop(name, None)
        if found:
            found[0].lease.end(outcome, now)
        return found is not None

    def expire(self, now: float) -> None:
        while self._open:
            name, (_, expires_at) = next(iter(self._open.items()))
            if expires_at > now:
                return
            self.free(name, Outcome.CANCELLED, now)
