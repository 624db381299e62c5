"""Requests routed for a gateway that does its own proxying. One that is abandoned expires."""

import asyncio
import secrets
import time
from collections import OrderedDict

from kvroute_router.base.metrics import Outcome
from kvroute_router.routing.routed import RoutedRequest

MAX_RESERVATIONS = 20_000
EXPIRY_CHECK_SECONDS = 0.1


class Reservations:
    """Any call about a reservation renews it for `lifetime_seconds`."""

    def __init__(self, lifetime_seconds: float) -> None:
        self.lifetime_seconds = lifetime_seconds
        self._open: OrderedDict[str, tuple[RoutedRequest, float]] = OrderedDict()

    @property
    def is_full(self) -> bool:
        return len(self._open) >= MAX_RESERVATIONS

    def add(self, routed: RoutedRequest, now: float) -> str:
        name = secrets.token_hex(12)
        self._open[name] = (routed, now + self.lifetime_seconds)
        return name

    def renew(self, name: str, now: float) -> RoutedRequest | None:
        if routed := self.take(name):
            self._open[name] = (routed, now + self.lifetime_seconds)
        return routed

    def take(self, name: str) -> RoutedRequest | None:
        """The caller must end it."""
        return self._open.pop(name)[0] if name in self._open else None

    def expire(self, now: float) -> None:
        while self._open and next(iter(self._open.values()))[1] <= now:
            self._open.popitem(last=False)[1][0].end(Outcome.CANCELLED, now)

    async def keep_expiring(self) -> None:
        while True:
            await asyncio.sleep(EXPIRY_CHECK_SECONDS)
            self.expire(time.monotonic())
