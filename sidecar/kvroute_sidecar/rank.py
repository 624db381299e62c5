"""One data-parallel rank: its cache, its load, and whether the two tell the same story."""

from msgspec.structs import replace

from kvroute_common.wire import Load, RankState
from kvroute_sidecar.batcher import Batcher
from kvroute_sidecar.cache import RankCache
from kvroute_sidecar.debouncer import Debouncer
from kvroute_sidecar.engines.base import RankReading, count
from kvroute_sidecar.events import Counts, Decoder
from kvroute_sidecar.sequencer import POLL_SECONDS, REPLY_SECONDS, Sequencer
from kvroute_sidecar.silence import Silence

# One pass can take some seconds. A scheduler that is still for longer has hung, or is paused.
STALL_SECONDS = 10.0


class Rank:
    def __init__(self, batcher: Batcher, decode: Decoder, has_replay: bool, counts: Counts) -> None:
        self.batcher = batcher
        self.cache = RankCache(batcher, decode, counts)
        self.sequencer = Sequencer(self.cache, has_replay, counts)
        self.debouncer = Debouncer()
        self.load = Load()
        self.capacity_blocks = 0
        self.is_stalled = False
        # Whether the socket that brings its events has a peer.
        self.is_connected = False
        self._host_capacity_blocks = 0
        self._silence = Silence()
        self._pulse: object = None
        self._pulse_at = 0.0

    def on_reading(self, reading: RankReading, block_size: int, now: float) -> None:
        if reading.capacity_tokens and block_size:
            self.capacity_blocks = count(reading.capacity_tokens // block_size) or 0
        if reading.host_capacity_tokens and block_size:
            self._host_capacity_blocks = reading.host_capacity_tokens // block_size
        if reading.pulse is None or (reading.pulse, self._last_batch) != self._pulse:
            self._pulse, self._pulse_at = (reading.pulse, self._last_batch), now
        self.is_stalled = now - self._pulse_at >= STALL_SECONDS
        self.load = reading.load
        if self.load.kv_usage is not None and self.capacity_blocks:
            # Engines count only the blocks that requests hold, and not the evictable cache.
            used = round(self.load.kv_usage * self.capacity_blocks)
            self.load = replace(self.load, used_blocks=used, active_decode_blocks=used)
        if self.load != Load():
            self.debouncer.update(self.load, now)
        self._silence.on_reading(reading, block_size, self._last_batch, now)

    def is_silent(self, now: float) -> bool:
        return self._silence.is_too_long(self._last_batch, now)

    def is_complete(self, now: float) -> bool:
        replay_vouches = now - self.sequencer.answered_at < POLL_SECONDS + REPLY_SECONDS
        came_late = not self.sequencer.next_seq and self._silence.engine_was_used(now)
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
            host_capacity_blocks=self._host_capacity_blocks or self.cache.host_capacity_blocks,
        )

    @property
    def _last_batch(self) -> tuple[int, int]:
        return self.sequencer.restarts, self.sequencer.next_seq
