"""What room each cache has, and what storing more in it would evict.

Engines evict the block that was used longest ago. So the blocks near the end of a cache's LRU say
it all: the younger they are, the likelier it is that their conversation comes back for them.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable

import msgspec
import numpy as np

from kvroute_common import wire
from kvroute_common.hashing import pack_hashes, unpack_hashes
from kvroute_common.wire import Name, Rank, Tier
from kvroute_router.routing.state.recent_blocks import MARKS_PER_CACHE, RecentBlocks
from kvroute_router.routing.state.return_times import ReturnTimes
from kvroute_router.workers import loads
from kvroute_router.workers.fleet import Fleet
from kvroute_router.workers.worker import Target

# The blocks at this depth stand for those that go next. The rest is room for outputs and growth.
EVICTION_DEPTH = 7 / 8
# Returns are still seen after this many times the pool's cache has been written over them.
REMEMBERED_CACHES = 8
SURVEY_SECONDS = 2.0
# A larger pool is looked at over several ticks, so that a survey does not stall requests.
CACHES_PER_TICK = 128
# The blocks of a request that runs or waits are not idle, so they are touched this often.
RETOUCH_SECONDS = 8.0
# A cache that reports this much less than was sent to it has been cleared.
LOST_RATIO = 1.5
# Finer steps of fullness would only break ties, and always the same way.
FULLNESS_STEPS = 64
MARKS_BETWEEN_PRICINGS = MARKS_PER_CACHE // FULLNESS_STEPS
MAX_UNSHARED_USES = 1024
MAX_MARKS_PER_SHARE = 16_384


class SharedUse(msgspec.Struct, frozen=True, array_like=True):
    """A request has used these marks, on the target if `is_stored`, and else by waiting for it."""

    worker: Name
    rank: Rank
    marks: bytes
    is_stored: bool
    is_arrival: bool

    def __post_init__(self) -> None:
        wire.check_packed(self.marks)


def cache_blocks(target: Target) -> int:
    """What it can keep without a new prefill. A host tier also holds copies of the device's."""
    host_blocks = target.host_capacity_blocks or target.copy.block_count(Tier.HOST)
    return max(target.capacity_blocks, host_blocks)


class CacheUse:
    """Writes its figures to the load table."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._caches: dict[Target, RecentBlocks] = {}
        self._pool = RecentBlocks(REMEMBERED_CACHES)
        self._returns = ReturnTimes()
        self._open: OrderedDict[Hashable, tuple[Target, list[int], bool, float]] = OrderedDict()
        self._unshared: deque[tuple[Target, list[int], bool, bool]] = deque(
            maxlen=MAX_UNSHARED_USES
        )
        self._surveyed_at: float | None = None
        self._unchecked: list[Target] = []
        self._unpriced_marks = 0
        # As of the last survey, since a walk over a large pool takes milliseconds.
        self.surveyed_targets: list[Target] = []
        self.surveyed_working_set: float | None = None
        self.capacity_tokens = 0
        self.mean_cache_tokens = 0.0
        # That a block of a request is one that an earlier request had.
        self.return_chance = 0.0
        # That it will be used again. Unlike the last, it is not lowered by a wave of newcomers.
        self.next_turn_chance = 0.0

    def begin(
        self,
        user: Hashable,
        target: Target,
        hashes: bytes,
        now: float,
        is_stored: bool,
        is_arrival: bool,
    ) -> None:
        """The blocks are in use until `end` is called with the same `user`."""
        if hashes and (marks := self._cache(target).marks(hashes)):
            self._open[user] = (target, marks, is_stored, now)
            self._use(target, marks, is_stored, is_arrival, now)

    def end(self, user: Hashable, now: float) -> None:
        if use := self._open.pop(user, None):
            self._use(*use[:3], False, now)

    def share(self, is_heard: bool) -> list[SharedUse]:
        """Each is sent once. The next use of the same blocks makes up for one that is lost."""
        if not is_heard:
            self._unshared.clear()
        uses, mark_count = [], 0
        while self._unshared and mark_count < MAX_MARKS_PER_SHARE:
            target, marks, is_stored, is_arrival = self._unshared.popleft()
            packed = pack_hashes(marks[:MAX_MARKS_PER_SHARE])
            uses.append(SharedUse(target.worker.id, target.rank, packed, is_stored, is_arrival))
            mark_count += len(marks)
        return uses

    def merge(self, uses: list[SharedUse], now: float) -> None:
        for use in uses[:MAX_UNSHARED_USES]:
            if target := self._fleet.target(use.worker, use.rank):
                marks = list(unpack_hashes(use.marks))
                self._touch(target, marks, use.is_stored, use.is_arrival, now)

    def tick(self, now: float) -> bool:
        """Call a few times a second. Returns whether the pool's figures are new."""
        while self._open and now - next(iter(self._open.values()))[3] >= RETOUCH_SECONDS:
            user, (target, marks, is_stored, _) = self._open.popitem(last=False)
            self._open[user] = (target, marks, is_stored, now)
            self._use(target, marks, is_stored, False, now)
        is_due = self._surveyed_at is None or now - self._surveyed_at >= SURVEY_SECONDS
        if is_due and not self._unchecked:
            self._unchecked = list(self._fleet.targets())
        for target in self._unchecked[:CACHES_PER_TICK]:
            if not target.is_removed:
                self._check(target)
        del self._unchecked[:CACHES_PER_TICK]
        if is_due:
            self._survey(now)
        self._price(now)
        return is_due

    def working_set(self) -> float | None:
        """The blocks of active conversations over the pool's cache, if its size is known."""
        # Not the surveyed figure: the autoscaler multiplies this by the workers of this moment.
        return self._active_share(sum(map(cache_blocks, self._prefilling_targets())))

    def forget(self, target: Target) -> None:
        self._caches.pop(target, None)
        self._fleet.loads.values[loads.RECENT_FILL, target.slot] = 0

    def _prefilling_targets(self) -> list[Target]:
        """Those whose caches save prefill. Decode workers count only if there are no others."""
        ready = [target for target in self._fleet.targets() if target.worker.state == "ready"]
        return [target for target in ready if target.worker.role != "decode"] or ready

    def _active_share(self, blocks: int) -> float | None:
        return self._returns.active_marks * self._pool.blocks_per_mark / blocks if blocks else None

    def _cache(self, target: Target) -> RecentBlocks:
        if (cache := self._caches.get(target)) is None:
            cache = self._caches[target] = RecentBlocks(EVICTION_DEPTH)
            cache.resize(cache_blocks(target))
        return cache

    def _use(
        self, target: Target, marks: list[int], is_stored: bool, is_arrival: bool, now: float
    ) -> None:
        self._unshared.append((target, marks, is_stored, is_arrival))
        self._touch(target, marks, is_stored, is_arrival, now)

    def _touch(
        self, target: Target, marks: list[int], is_stored: bool, is_arrival: bool, now: float
    ) -> None:
        before = self._pool.touch(marks, now)
        if is_arrival:
            self._returns.on_request(len(before), [now - at for at in before if at is not None])
        if is_stored and not target.is_removed:
            cache = self._cache(target)
            self._unpriced_marks += cache.touch(marks, now).count(None)
            self._note(target, cache)
            if self._unpriced_marks >= MARKS_BETWEEN_PRICINGS:
                self._price(now)

    def _note(self, target: Target, cache: RecentBlocks) -> None:
        values = self._fleet.loads.values
        values[loads.RECENT_FILL, target.slot] = cache.fill
        values[loads.OLDEST_USED_AT, target.slot] = next(iter(cache.used_at.values()), 0.0)

    def _check(self, target: Target) -> None:
        """Compares what was sent to a cache with what it reports."""
        values = self._fleet.loads.values
        cache, capacity = self._cache(target), cache_blocks(target)
        held = max(target.copy.block_count(), target.copy.block_count(Tier.HOST))
        cache.resize(capacity)
        if target.routing == "exact":
            running = values[loads.CONTEXT_TOKENS, target.slot] / target.worker.block_size
            cache.keep_newest(LOST_RATIO * (held + running))
        self._note(target, cache)
        values[loads.REPORTED_FILL, target.slot] = min(1, held / capacity) if capacity else 0

    def _survey(self, now: float) -> None:
        self.surveyed_targets = self._prefilling_targets()
        sizes = [(cache_blocks(each), each.worker.block_size) for each in self.surveyed_targets]
        self.capacity_tokens = sum(count * block_size for count, block_size in sizes)
        self.mean_cache_tokens = self.capacity_tokens / max(1, len(sizes))
        if blocks := sum(count for count, _ in sizes):
            self._pool.resize(blocks)
        seconds = 0.0 if self._surveyed_at is None else now - self._surveyed_at
        self._surveyed_at = now
        self._returns.learn(now - np.fromiter(self._pool.used_at.values(), np.float64), seconds)
        self.surveyed_working_set = self._active_share(blocks)
        self.return_chance = self._returns.returning_share
        # Pauses shorter than a survey are seen only in that share.
        after_pause = float(self._returns.chance(np.array([SURVEY_SECONDS]))[0])
        self.next_turn_chance = max(self.return_chance, after_pause)

    def _price(self, now: float) -> None:
        self._unpriced_marks = 0
        values = self._fleet.loads.values
        is_full = values[loads.RECENT_FILL] >= 1
        ages = np.where(is_full, now - values[loads.OLDEST_USED_AT], np.inf)
        oldest = ages.max(where=is_full, initial=1e-9)
        haste = np.maximum(1 - ages / oldest, 0)
        fullness = (values[loads.REPORTED_FILL] + values[loads.RECENT_FILL] + haste) / 3
        values[loads.FULLNESS] = np.floor(fullness * FULLNESS_STEPS) / FULLNESS_STEPS
        values[loads.EVICTED_RETURN_CHANCE] = self._returns.chance(ages)
        values[loads.EVICTED_RETURN_RATE] = self._returns.rate(ages)
