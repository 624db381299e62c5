"""What this router sent to a rank: a guess at its cache, for when events cannot be trusted."""

from kvroute_router.index import BlockIndex

# Without events nothing says when a block was evicted, so a guess also expires.
GENERATION_SECONDS = 300.0
DEFAULT_CAPACITY_BLOCKS = 32_768
MAX_CAPACITY_BLOCKS = 2**20


class GuessedCache:
    """Two generations, each up to the engine's cache, so that it forgets nothing an LRU would hold.

    A wrong guess costs what a miss would have anyway. A forgotten one moves a conversation.
    """

    def __init__(self, index: BlockIndex, now: float) -> None:
        self._index = index
        self.holders = (index.open(), index.open())
        self._started_at = now
        self.used_at = now
        # Some of it will never be in events, however well they work.
        self.has_chains = False

    def add(self, hashes: bytes, now: float) -> None:
        self._index.store(self.holders[0], hashes)
        self.used_at = now

    def age(self, capacity_blocks: int, now: float) -> bool:
        """Drops the older generation when the newer is full or old. Returns whether it did."""
        newer, older = self.holders
        limit = min(capacity_blocks or DEFAULT_CAPACITY_BLOCKS, MAX_CAPACITY_BLOCKS)
        if self._index.digest(newer)[0] <= limit and now - self._started_at < GENERATION_SECONDS:
            return False
        self._index.close(older)
        self.holders = (self._index.open(), newer)
        self._started_at = now
        return True

    def is_expired(self, now: float) -> bool:
        return now - self.used_at > 2 * GENERATION_SECONDS

    def close(self) -> None:
        for holder in self.holders:
            self._index.close(holder)
