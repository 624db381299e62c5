"""Every target's load in one array, so that scoring a thousand workers takes a few operations."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# What the routers have in flight, over all replicas.
ACTIVE_REQUESTS = 0
PREFILL_TOKENS = 1
CONTEXT_TOKENS = 2
# Prefill that waits in this router's queue for the target.
HELD_TOKENS = 3
# What the engine reports.
ENGINE_REQUESTS = 4
WAITING_REQUESTS = 5
KV_USAGE = 6
CAPACITY_TOKENS = 7
# Load that the engine reports and no router accounts for.
OUTSIDE_REQUESTS = 8
OUTSIDE_PREFILL_TOKENS = 9
# Prefill time as a multiple of the pool's average.
SLOWNESS = 10
# The number of this router's last dispatch to the target.
LAST_DISPATCH = 11
# The share of recent time with prefill to do.
PREFILL_BUSY = 12
# The most requests in flight in this period and in the one before.
PEAK_REQUESTS = 13
EARLIER_PEAK_REQUESTS = 14
# A stretch begins when an idle target gets a prompt or a busy one ends a prefill. These are the
# prefill that it had then, when that was, when it should be through, and at what rate.
STRETCH_TOKENS = 15
STRETCH_BEGAN_AT = 16
STRETCH_DUE_AT = 17
STRETCH_TOKENS_PER_SECOND = 18
# Requests that wait in this router's queue for the target.
HELD_REQUESTS = 19
# Requests that this router has sent since the engine's figures came.
SENT_SINCE_REPORT = 20
# How full the cache is: by the engine's events, and with blocks whose last use the routers saw.
REPORTED_FILL = 21
RECENT_FILL = 22
# When the first of those to be evicted was last used.
OLDEST_USED_AT = 23
# From 0 for an empty cache, through 2/3 for a full one, to 1 for one that turns over at once.
FULLNESS = 24
# For the blocks that it would evict next: whether they will be used again, and how soon.
EVICTED_RETURN_CHANCE = 25
EVICTED_RETURN_RATE = 26
# The pairs of a new and an earlier token that attention visits in PREFILL_TOKENS.
PREFILL_PAIRS = 27
FIGURE_COUNT = 28

BUSY_WINDOW_SECONDS = 10.0
# An engine's report may be this old, and then still counts requests that have ended.
REPORT_LAG_SECONDS = 1.0


def prefill_left(figures: Floats, now: float) -> Floats:
    """Dispatched prefill, less the progress that time implies. For a table or for one column.

    Once a first token is overdue the credit shrinks again, so a stalled worker never looks free.
    """
    off_tokens = abs(now - figures[STRETCH_DUE_AT]) * figures[STRETCH_TOKENS_PER_SECOND]
    left: Floats = figures[PREFILL_TOKENS] - np.maximum(figures[STRETCH_TOKENS] - off_tokens, 0)
    return left


class LoadTable:
    """`values[FIGURE, target.slot]`. The array is replaced when it grows, so do not keep it."""

    def __init__(self) -> None:
        self.values: Floats = np.zeros((FIGURE_COUNT, 0))
        self._free: list[int] = []
        self._sampled_at: float | None = None
        self._peak_period_ends_at = 0.0

    def allocate(self) -> int:
        if not self._free:
            size = self.values.shape[1]
            added = max(size, 16)
            self.values = np.hstack([self.values, np.zeros((FIGURE_COUNT, added))])
            self._free = list(range(size + added - 1, size - 1, -1))
        slot = self._free.pop()
        self.values[:, slot] = 0
        self.values[SLOWNESS, slot] = 1
        return slot

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def add(
        self, slot: int, requests: int, prefill_tokens: int, context_tokens: int, pairs: int
    ) -> None:
        values = self.values
        if requests:
            active = values[ACTIVE_REQUESTS, slot] = values[ACTIVE_REQUESTS, slot] + requests
            if active > values[PEAK_REQUESTS, slot]:
                values[PEAK_REQUESTS, slot] = active
        if prefill_tokens:
            values[PREFILL_TOKENS, slot] += prefill_tokens
        if pairs:
            values[PREFILL_PAIRS, slot] += pairs
        if context_tokens:
            values[CONTEXT_TOKENS, slot] += context_tokens

    def sample(self, now: float, typical_prefill_tokens: float) -> None:
        """Updates the figures that are derived from the others over time."""
        values = self.values
        elapsed = 0.0 if self._sampled_at is None else now - self._sampled_at
        self._sampled_at = now
        busy = values[PREFILL_TOKENS] > 0
        step = min(1.0, elapsed / BUSY_WINDOW_SECONDS)
        values[PREFILL_BUSY] += (busy - values[PREFILL_BUSY]) * step

        if now >= self._peak_period_ends_at:
            self._peak_period_ends_at = now + REPORT_LAG_SECONDS
            values[EARLIER_PEAK_REQUESTS] = values[PEAK_REQUESTS]
            values[PEAK_REQUESTS] = values[ACTIVE_REQUESTS]
        accounted = np.maximum(values[PEAK_REQUESTS], values[EARLIER_PEAK_REQUESTS])
        outside = values[OUTSIDE_REQUESTS] = np.maximum(values[ENGINE_REQUESTS] - accounted, 0)
        outside_waiting = np.minimum(outside, values[WAITING_REQUESTS])
        values[OUTSIDE_PREFILL_TOKENS] = outside_waiting * typical_prefill_tokens
