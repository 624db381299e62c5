"""Keeps the routing health current, logs each change once, and keeps a timeline for charts."""

import asyncio
import logging
import time
from collections import deque
from typing import NamedTuple

from kvroute_common.bus import Bus
from kvroute_common.status import PoolStatus, RoutingHealth
from kvroute_common.wire import WorkerState
from kvroute_router.base.prompt import Diagnosis
from kvroute_router.base.recent import HALF_LIFE_SECONDS, RecentRatio
from kvroute_router.engines import dialect_for
from kvroute_router.models.readiness import Readiness
from kvroute_router.prompts.matcher import Matcher
from kvroute_router.routing.core import RoutingCore
from kvroute_router.routing.health.diagnosis import diagnose, tokens_differ
from kvroute_router.routing.status import pool_status

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 1.0
TIMELINE_POINTS = 600
LOST_SECONDS = 300.0
MAX_LOST_WORKERS = 100
# Less than this is the fading trace of requests that ended a while ago.
ACTIVE_REQUESTS_PER_SECOND = 0.01
COMPARE_AGAIN_SECONDS = 30.0


class TimelinePoint(NamedTuple):
    unix_seconds: float
    predicted_hit_rate: float | None
    actual_hit_rate: float | None
    ttft_mean_ms: float | None
    ttft_p90_ms: float | None
    reply_mean_ms: float | None
    queued_requests: int
    in_flight_requests: int


class Monitor:
    def __init__(self, core: RoutingCore, readiness: Readiness, matcher: Matcher, bus: Bus) -> None:
        self.health = RoutingHealth()
        self.timeline: deque[TimelinePoint] = deque(maxlen=TIMELINE_POINTS)
        # Workers that went without draining, and when.
        self.lost: dict[str, float] = {}
        self._failed_share = RecentRatio()
        self._states: dict[str, WorkerState] = {}
        self._ended, self._counted_at = (0, 0), time.monotonic()
        self._core = core
        self._readiness = readiness
        self._matcher = matcher
        self._bus = bus
        self._verdict: Diagnosis = "unknown"
        self._compared_at = float("-inf")
        self._compared_demotions = 0

    def summary(self) -> PoolStatus:
        """The status without its workers, of which a large pool has too many for one turn."""
        is_ready, now = self._readiness.is_ready, time.monotonic()
        return pool_status(self._core, now, is_ready, self.health, with_workers=False)

    def failed_share(self, now: float) -> float:
        """Of recent requests. Reading the counter is slow, so it is done mostly when asked."""
        before, self._ended = self._ended, self._core.metrics.ended_requests()
        seconds, self._counted_at = now - self._counted_at, now
        # At least one request a second lets the share fade in a quiet pool.
        ended = max(seconds, self._ended[0] - before[0])
        self._failed_share.add(self._ended[1] - before[1], ended, now)
        return self._failed_share.value or 0.0

    async def run(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            if self._readiness.is_ready:
                await self._compare_tokens_if_they_differ()
                self._update_health()
                self._extend_timeline()
                self._note_losses(time.monotonic())

    async def _compare_tokens_if_they_differ(self) -> None:
        worker = self._core.fleet.groups.spokesman(None)
        demotions = self._matcher.shapes.demotions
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
        worker = self._core.fleet.groups.spokesman(None)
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

    def _note_losses(self, now: float) -> None:
        workers = self._core.fleet.workers
        gone = [
            name for name, was in self._states.items() if name not in workers and was != "draining"
        ]
        self._states = {name: worker.state for name, worker in workers.items()}
        lost = [*self.lost.items(), *((name, now) for name in gone)][-MAX_LOST_WORKERS:]
        self.lost = {
            name: at for name, at in lost if name not in workers and now - at < LOST_SECONDS
        }
        if now - self._counted_at >= HALF_LIFE_SECONDS:
            self.failed_share(now)

    def _extend_timeline(self) -> None:
        status = self.summary()
        # Hit rates keep their last value, which would draw as traffic where there is none.
        is_active = status.requests_per_second > ACTIVE_REQUESTS_PER_SECOND
        reply_seconds = self._core.traffic.reply_seconds.value
        self.timeline.append(
            TimelinePoint(
                time.time(),
                status.predicted_hit_rate if is_active else None,
                status.actual_hit_rate if is_active else None,
                status.ttft_mean_ms,
                status.ttft_p90_ms,
                1000 * reply_seconds if is_active and reply_seconds else None,
                status.queued_requests,
                status.in_flight_requests,
            )
        )
