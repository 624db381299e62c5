"""One data-parallel rank: its cache, its load, and whether the two tell the same story."""

from math import inf

from msgspec.structs import replace

from kvroute_common.wire import Load, RankState
from kvroute_sidecar.batcher import Batcher
from kvroute_sidecar.cache import Decoder, RankCache
from kvroute_sidecar.debouncer import Debouncer
from kvroute_sidecar.engines.base import RankReading, count
from kvroute_sidecar.events import Counts
from kvroute_sidecar.sequencer import POLL_SECONDS, REPLY_SECONDS, Sequencer

# Events trail the engine's counters by at most a long pass or so.
EVENT_LAG_SECONDS = 2.0
SILENCE_SECONDS = 8.0


class Rank:
    def __init__(self, batcher: Batcher, decode: Decoder, has_replay: bool, counts: Counts) -> None:
        self.batcher = batcher
        self.cache = RankCache(batcher, decode, counts)
        self.sequencer = Sequencer(self.cache, has_replay, counts)
        self.debouncer = Debouncer()
        self.load = Load()
        self.capacity_blocks = 0
        # The sequencer's count of restarts when the engine's start time was last read.
        self.restarts_at_reading = 0
        self._counters_at_last_batch = RankReading()
        self._last_batch = (0, 0)
        self._events_owed_since = inf
        # When the engine was first seen to have computed enough for a block.
        self._used_since = inf

    def on_reading(self, reading: RankReading, block_size: int, now: float) -> None:
        if reading.capacity_tokens and block_size:
            self.capacity_blocks = count(reading.capacity_tokens // block_size) or 0
        self.load = reading.load
        if self.load.kv_usage is not None and self.capacity_blocks:
            # Engines count only the blocks that requests hold, and not the evictable cache.
            used = round(self.load.kv_usage * self.capacity_blocks)
            self.load = replace(self.load, used_blocks=used, active_decode_blocks=used)
        if self.load != Load():
            self.debouncer.update(self.load, now)
        self._check_for_silence(reading, block_size, now)

    def is_silent(self, now: float) -> bool:
        """Whether the engine must have stored blocks a while ago, and no batch came since."""
        return self._last_batch == self._batch and now - self._events_owed_since >= SILENCE_SECONDS

    def is_complete(self, now: float) -> bool:
        replay_vouches = now - self.sequencer.answered_at < POLL_SECONDS + REPLY_SECONDS
        came_late = not self.sequencer.next_seq and now - self._used_since >= EVENT_LAG_SECONDS
        return self.cache.complete and (replay_vouches or not (came_late or self.is_silent(now)))

    def state(self, now: float) -> RankState:
        """Describes what was sent, so the batcher must have just been flushed."""
        batcher = self.batcher
        return RankState(
            rank=batcher.rank,
            epoch=batcher.epoch,
            seq=batcher.seq,
            digests=batcher.digests,
            complete=self.is_complete(now),
            capacity_blocks=self.capacity_blocks,
            load=self.load,
        )

    @property
    def _batch(self) -> tuple[int, int]:
        return self.sequencer.restarts, self.sequencer.next_seq

    def _check_for_silence(self, reading: RankReading, block_size: int, now: float) -> None:
        computed = reading.computed_prompt_tokens
        if computed is None:
            return
        self._used_since = min(self._used_since, now) if computed >= block_size > 0 else inf
        before = self._counters_at_last_batch
        if self._last_batch != self._batch or computed < (before.computed_prompt_tokens or 0):
            self._last_batch, self._events_owed_since = self._batch, inf
            before = reading if self.sequencer.next_seq else RankReading()
            self._counters_at_last_batch = before
        requests = (reading.finished_requests or 0) - (before.finished_requests or 0)
        requests += (self.load.running_requests or 0) + (self.load.waiting_requests or 0)
        # Each request may end in a partial block, which sends no event.
        beyond_partial = computed - (before.computed_prompt_tokens or 0) - requests * block_size
        if beyond_partial > block_size > 0:
            self._events_owed_since = min(self._events_owed_since, now)
        else:
            self._events_owed_since = inf
