"""Keeps the routing health current, logs each change once, and keeps a timeline for charts."""

import asyncio
import logging
import time
from collections import deque
from typing import NamedTuple

from kvroute_common.bus import Bus
from kvroute_common.status import PoolStatus, RoutingHealth
from kvroute_router.engines import dialect_for
from kvroute_router.models.readiness import Readiness
from kvroute_router.prompts.matcher import Matcher
from kvroute_router.routing.core import RoutingCore
from kvroute_router.routing.health.diagnosis import TokenVerdict, diagnose, tokens_differ
from kvroute_router.routing.status import pool_status

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 1.0
TIMELINE_POINTS = 600
COMPARE_AGAIN_SECONDS = 30.0


class TimelinePoint(NamedTuple):
    unix_seconds: float
    predicted_hit_rate: float | None
    actual_hit_rate: float | None
    ttft_mean_ms: float | None
    ttft_p90_ms: float | None
    queued_requests: int
    in_flight_requests: int


class Monitor:
    def __init__(self, core: RoutingCore, readiness: Readiness, matcher: Matcher, bus: Bus) -> None:
        self.health = RoutingHealth()
        self.timeline: deque[TimelinePoint] = deque(maxlen=TIMELINE_POINTS)
        self._core = core
        self._readiness = readiness
        self._matcher = matcher
        self._bus = bus
        self._verdict: TokenVerdict = "unknown"
        self._compared_at = float("-inf")
        self._compared_demotions = 0

    def summary(self) -> PoolStatus:
        """The status without its workers, of which a large pool has too many for one turn."""
        is_ready, now = self._readiness.is_ready, time.monotonic()
        return pool_status(self._core, now, is_ready, self.health, with_workers=False)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            if self._readiness.is_ready:
                await self._compare_tokens_if_they_differ()
                self._update_health()
                self._extend_timeline()

    async def _compare_tokens_if_they_differ(self) -> None:
        worker, demotions = self._core.fleet.spokesman(None), self._matcher.shapes.demotions
        is_due = time.monotonic() - self._compared_at >= COMPARE_AGAIN_SECONDS
        has_doubt = demotions != self._compared_demotions or self._is_worked_around()
        if worker is not None and is_due and (has_doubt or tokens_differ(self._core)):
            self._compared_at, self._compared_demotions = time.monotonic(), demotions
            self._verdict = await self._matcher.diagnose(dialect_for(worker.info))

    def _is_worked_around(self) -> bool:
        """One odd kind of request is no fault of the pool's, but a wrong template is."""
        if self._verdict in ("tokenizer", "template"):
            shares = self._core.token_check.shares(time.monotonic())
            if shares.get("engine", 0) + shares.get("chain", 0) > 0.5:
                return True
        worker = self._core.fleet.spokesman(None)
        return worker is not None and self._matcher.doubts_plain_chats(dialect_for(worker.info))

    def _update_health(self) -> None:
        before, now = self.health, time.monotonic()
        self.health = diagnose(
            self._core, self._verdict, self._bus.connected, now, self._is_worked_around()
        )
        if self.health.reason == before.reason:
            return
        if self.health.ok:
            log.info("cache routing is exact again")
        else:
            log.warning(
                "cache routing is degraded (%s): %s", self.health.reason, self.health.message
            )

    def _extend_timeline(self) -> None:
        status = self.summary()
        # Hit rates keep their last value, which would draw as traffic where there is none.
        is_active = status.ttft_mean_ms is not None
        self.timeline.append(
            TimelinePoint(
                time.time(),
                status.predicted_hit_rate if is_active else None,
                status.actual_hit_rate if is_active else None,
                status.ttft_mean_ms,
                status.ttft_p90_ms,
                status.queued_requests,
                status.in_flight_requests,
            )
        )
