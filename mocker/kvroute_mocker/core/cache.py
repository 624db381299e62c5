"""A paged KV cache with prefix reuse and LRU eviction.

Every block is empty, idle (cached, and free to be evicted) or in use by requests.
"""

from collections import OrderedDict
from itertools import islice

from kvroute_mocker.core.events import Cleared, KvEvent, Stored
from kvroute_mocker.core.host import HostCache
from kvroute_mocker.core.request import Block, Request


class PagedCache:
    def __init__(
        self, capacity_blocks: int, rank: int, merge_copies: bool, host: HostCache
    ) -> None:
        self.host = host
        self.capacity_blocks = capacity_blocks
        self.empty_blocks = capacity_blocks
        self.copies: dict[int, list[Block]] = {}
        self.idle: OrderedDict[Block, None] = OrderedDict()
        self.events: list[KvEvent] = []
        self._rank = rank
        self._merge_copies = merge_copies

    @property
    def available_blocks(self) -> int:
        return self.empty_blocks + len(self.idle)

    @property
    def used_blocks(self) -> int:
        return self.capacity_blocks - self.available_blocks

    def admit(self, request: Request, blocks: int, reusable_blocks: int) -> bool:
        """Gives `request` all its blocks or none. Those it reuses become `request.blocks`."""
        hits = []
        idle_hits = 0
        for block_hash in islice(request.hashes, reusable_blocks):
            copies = self.copies.get(block_hash)
            if copies is None:
                break
            hits.append(copies[0])
            idle_hits += not copies[0].users
        if blocks - len(hits) > self.available_blocks - idle_hits:
            return False
        for block in hits:
            self._use(block)
        request.blocks = hits
        # Before making room, which may push other blocks into the host's tier.
        request.host_blocks = len(self.host.match(request.hashes[len(hits) : reusable_blocks]))
        if request.host_blocks:
            self.host.on_reloading(request.hashes[: len(hits) + request.host_blocks])
        self.allocate(request, blocks - len(hits))
        return True

    def allocate(self, request: Request, blocks: int) -> None:
        """The caller has checked `available_blocks`."""
        if blocks > self.empty_blocks:
            self._evict(blocks - self.empty_blocks)
        self.empty_blocks -= blocks
        request.unhashed_blocks += blocks

    def store(self, request: Request, full_blocks: int, events: list[KvEvent]) -> None:
        """Makes the first `full_blocks` blocks of `request` reusable, and says so in `events`."""
        first, end = len(request.blocks), min(full_blocks, len(request.hashes))
        if first >= end:
            return
        request.unhashed_blocks -= end - first
        while self._merge_copies and first < end and request.hashes[first] in self.copies:
            block = self.copies[request.hashes[first]][0]
            self._use(block)
            request.blocks.append(block)
            self.empty_blocks += 1
            first += 1
        if hashes := request.hashes[first:end]:
            for block_hash in hashes:
                block = Block(block_hash)
                self.copies.setdefault(block_hash, []).append(block)
                request.blocks.append(block)
            self.host.on_stored(Stored(self._rank, hashes, request, first), events)

    def release(self, request: Request) -> None:
        # Tail first, so that a prefix outlives its continuations.
        for block in reversed(request.blocks):
            block.users -= 1
            if not block.users:
                self.idle[block] = None
        self.empty_blocks += request.unhashed_blocks
        request.blocks, request.unhashed_blocks = [], 0

    def clear(self, keeps_host: bool) -> None:
        """The caller has checked that no block is in use."""
        self.copies.clear()
        self.idle.clear()
        if not keeps_host:
            self.host.blocks.clear()
        self.empty_blocks = self.capacity_blocks
        self.events.append(Cleared(self._rank))

    def take_events(self) -> list[KvEvent]:
        events, self.events = self.events, []
        return events

    def _use(self, block: Block) -> None:
        if not block.users:
            del self.idle[block]
        block.users += 1

    def _evict(self, blocks: int) -> None:
        hashes = []
        for _ in range(blocks):
            block = self.idle.popitem(last=False)[0]
            copies = self.copies[block.hash]
            copies.remove(block)
            if not copies:
                del self.copies[block.hash]
            hashes.append(block.hash)
        self.empty_blocks += blocks
        self.host.on_evicted(hashes, self.events)
