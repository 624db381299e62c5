"""Tells an engine that has nothing to announce from one whose events do not arrive."""

from math import inf

from kvroute_sidecar.engines.base import RankReading

# A prompt's events and its share of the counters can appear this far apart, in either order.
LAG_SECONDS = 2.0
SILENCE_SECONDS = 6.0
# SGLang counts a prompt only when its request ends, so one rise proves nothing.
MIN_RISES = 3


class Silence:
    """Watches the engine's count of computed prompt tokens. `batch` names the last one applied."""

    def __init__(self) -> None:
        self._batch: object = None
        self._batch_at = -inf
        self._baseline = RankReading()
        self._computed = self._rises = 0
        self._owed_since = self._used_since = inf

    def on_reading(self, reading: RankReading, block_size: int, batch: object, now: float) -> None:
        computed = reading.computed_prompt_tokens
        if computed is None or not block_size:
            return
        self._used_since = min(self._used_since, now) if computed >= block_size else inf
        if batch != self._batch or computed < self._computed:
            self._batch, self._batch_at = batch, now
        if now - self._batch_at < LAG_SECONDS:
            self._baseline = reading
        requests = (reading.finished_requests or 0) - (self._baseline.finished_requests or 0)
        requests += (reading.load.running_requests or 0) + (reading.load.waiting_requests or 0)
        new_tokens = computed - (self._baseline.computed_prompt_tokens or 0)
        # Each request may end in a partial block, which sends no event.
        if new_tokens > (max(0, requests) + 1) * block_size:
            self._owed_since = min(self._owed_since, now)
            self._rises += computed > self._computed
        else:
            self._owed_since, self._rises = inf, 0
        self._computed = computed

    def is_too_long(self, batch: object, now: float) -> bool:
        """Whether the engine has kept filling blocks for a while, and no batch has come."""
        overdue = now - self._owed_since >= SILENCE_SECONDS
        return batch == self._batch and self._rises >= MIN_RISES and overdue

    def engine_was_used(self, now: float) -> bool:
        """Whether it may have filled a block, long enough ago for the event to have come."""
        return now - self._used_since >= LAG_SECONDS
