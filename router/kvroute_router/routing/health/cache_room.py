"""Says whether the pool's caches hold the active conversations, and if not, what to add."""

import logging
import math

from kvroute_common.status import CONVERSATIONAL_CHANCE, RoutingHealth
from kvroute_router.routing.health.traffic import Traffic
from kvroute_router.routing.state.cache_use import CacheUse
from kvroute_router.workers import loads
from kvroute_router.workers.worker import Target

log = logging.getLogger(__name__)

ENOUGH = RoutingHealth(True, "Enough")
# The verdict turns above 1 and back below this, which is also the size that is advised.
COMFORTABLE_WORKING_SET = 0.9
# A cache is idle with less than this share of its blocks, and of a fair part of the requests.
IDLE_SHARE = 1 / 4
# A new worker gets its part of the traffic sooner than this.
UNBALANCED_SECONDS = 20.0
# Engines do not say how large a token is. In an 8B model it is 128 KiB.
TOKENS_PER_GIB = 8192


class CacheRoom:
    def __init__(self, use: CacheUse, traffic: Traffic, table: loads.LoadTable) -> None:
        self.health = ENOUGH
        self._use = use
        self._traffic = traffic
        self._table = table
        self._balanced_at = math.inf

    def update(self, now: float) -> None:
        """Call after each survey. Logs each change of reason once."""
        targets, before = self._use.surveyed_targets, self.health
        unbalanced = self._unbalanced(targets, now)
        self._balanced_at = min(self._balanced_at, now) if unbalanced else now
        if now - self._balanced_at < UNBALANCED_SECONDS:
            unbalanced = None
        self.health = unbalanced or self._outgrown(targets) or ENOUGH
        if self.health.reason == before.reason:
            return
        if self.health.ok:
            log.info("the caches have room again")
        else:
            log.warning("the caches lack room (%s): %s", self.health.reason, self.health.message)

    def _outgrown(self, targets: list[Target]) -> RoutingHealth | None:
        working_set = self._use.surveyed_working_set or 0.0
        limit = COMFORTABLE_WORKING_SET if self.health.reason == "Outgrown" else 1.0
        if working_set <= limit or self._use.return_chance < CONVERSATIONAL_CHANCE:
            return None
        workers = len({target.worker for target in targets})
        growth = working_set / COMFORTABLE_WORKING_SET
        rounded = float(f"{growth * self._use.capacity_tokens / workers:.2g}")
        return RoutingHealth(
            False,
            "Outgrown",
            f"Active conversations need {working_set:.1f} times the cache, so turns wait or are"
            f" computed again. For room to spare, grow from {workers} to"
            f" {math.ceil(growth * workers)} workers, or give each a host cache (worker.hostCache)"
            f" for {rounded:,.0f} tokens, which is about {math.ceil(rounded / TOKENS_PER_GIB)}Gi"
            " for an 8B model.",
        )

    def _unbalanced(self, targets: list[Target], now: float) -> RoutingHealth | None:
        values, share = self._table.values, self._traffic.share
        fills = values[loads.RECENT_FILL].tolist()
        full = [each for each in targets if fills[each.slot] >= 1]
        if not full or self._traffic.requests.value(now) < 1:
            return None
        busiest = max(full, key=lambda each: share(each, now))
        fair = sum(share(each, now) for each in targets) / len(targets)
        idle = [
            each
            for each in targets
            if each.routing == "exact"
            and each.capacity_blocks
            and values[loads.REPORTED_FILL, each.slot] < IDLE_SHARE
            and share(each, now) < IDLE_SHARE * fair
        ]
        if not idle:
            return None
        return RoutingHealth(
            False,
            "Unbalanced",
            f"The cache of {busiest.worker.id} is full and it gets {share(busiest, now):.0%} of the"
            f" requests, while {len(idle)} of {len(targets)} caches are nearly empty, such as"
            f" {idle[0].worker.id}'s. Look for clients that share one session id, a --policy other"
            " than kv, or an adapter that few workers have.",
        )
