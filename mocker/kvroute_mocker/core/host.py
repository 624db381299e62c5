"""A tier in host memory behind a rank's GPU cache. It evicts the least recently used blocks.

A block is always used more recently than its continuations, so a chain loses its tail first.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from kvroute_common.wire import Tier
from kvroute_mocker.core.events import KvEvent, Moved, Removed, Stored
from kvroute_mocker.core.request import Request


class HostCache:
    """The base class is no tier at all. Each hook adds what it changed to `events`."""

    def __init__(self, capacity_blocks: int, rank: int) -> None:
        self.blocks: OrderedDict[int, None] = OrderedDict()
        self._capacity_blocks = capacity_blocks
        self._rank = rank

    def match(self, hashes: Sequence[int]) -> Sequence[int]:
        """The leading hashes that it holds."""
        return list(takewhile(self.blocks.__contains__, hashes))

    def on_reloading(self, hashes: Sequence[int]) -> None:
        """`hashes` is the whole chain, since a prefix must outlive its continuations."""
        for block_hash in filter(self.blocks.__contains__, reversed(hashes)):
            self.blocks.move_to_end(block_hash)

    def on_stored(self, stored: Stored, events: list[KvEvent]) -> None:
        """The GPU has computed or reloaded these blocks."""
        events.append(stored)

    def on_prefilled(self, request: Request, prompt_blocks: int, events: list[KvEvent]) -> None:
        pass

    def on_evicted(self, hashes: Sequence[int], events: list[KvEvent]) -> None:
        events.append(Removed(self._rank, hashes))

    def _trim(self, events: list[KvEvent]) -> None:
        excess = len(self.blocks) - self._capacity_blocks
        if evicted := [self.blocks.popitem(last=False)[0] for _ in range(excess)]:
            events.append(Removed(self._rank, evicted, Tier.HOST))


class CopyingHostCache(HostCache):
    """As in vLLM and SGLang: a prompt is copied once computed, and a reload leaves the copy."""

    def on_prefilled(self, request: Request, prompt_blocks: int, events: list[KvEvent]) -> None:
        hashes = request.hashes[: min(prompt_blocks, self._capacity_blocks)]
        held = len(self.match(hashes))
        for block_hash in reversed(hashes):
            self.blocks[block_hash] = None
            self.blocks.move_to_end(block_hash)
        self._trim(events)
        if held < len(hashes):
            events.append(Stored(self._rank, hashes[held:], request, held, Tier.HOST))


class MovingHostCache(HostCache):
    """As in TensorRT-LLM: a block goes there when the GPU evicts it, and leaves when reloaded."""

    def on_stored(self, stored: Stored, events: list[KvEvent]) -> None:
        if returned := self.match(stored.hashes):
            events.append(Moved(self._rank, returned, Tier.DEVICE))
        computed = stored.hashes[len(returned) :]
        if stale := [block_hash for block_hash in computed if block_hash in self.blocks]:
            events.append(Removed(self._rank, stale, Tier.HOST))
        for block_hash in (*returned, *stale):
            del self.blocks[block_hash]
        if computed:
            events.append(stored._replace(hashes=computed, first=stored.first + len(returned)))

    def on_evicted(self, hashes: Sequence[int], events: list[KvEvent]) -> None:
        self.blocks.update(dict.fromkeys(hashes))
        events.append(Moved(self._rank, hashes, Tier.HOST))
        self._trim(events)
