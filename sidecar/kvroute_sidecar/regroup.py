"""Turns an engine's tiny pages into blocks of a useful size.

SGLang's default page is one token. Mirrored as they are, pages would cost the sidecar, the bus and
every router sixteen times as much. A block takes the name of its last page: a radix cache evicts
from the leaves, so the block is there for exactly as long as that page is.
"""

from array import array
from collections.abc import Callable

import msgspec
from xxhash import xxh3_64_intdigest

from kvroute_common.hashing import TOKEN_BYTES, pack_hashes, unpack_hashes
from kvroute_common.wire import HASH_BYTES, Tier
from kvroute_sidecar.events import EngineHash, Removed, Stored

BLOCK_SIZE = 16
PAGE_SIZES = (1, 2)
# Only gaps leave runs behind. Beyond this many, all are forgotten.
MAX_RUNS = 2**20


def hashed_block_size(page_size: int) -> int:
    return BLOCK_SIZE if page_size in PAGE_SIZES else page_size


class Run(msgspec.Struct, array_like=True, gc=False, frozen=True):
    """The pages of one block, or of its beginning, packed."""

    parent_block: int | None
    seed: int
    pages: bytes
    tokens: bytes

    def first(self, page_count: int) -> "Run":
        token_bytes = len(self.tokens) * page_count * HASH_BYTES // len(self.pages)
        pages = self.pages[: page_count * HASH_BYTES]
        return Run(self.parent_block, self.seed, pages, self.tokens[:token_bytes])


def _page_ids(hashes: list[EngineHash]) -> list[int]:
    return [
        each & 2**64 - 1 if isinstance(each, int) else xxh3_64_intdigest(each) for each in hashes
    ]


class Regrouper:
    """Every page on the device is in at least one run. Runs are keyed by their last page."""

    def __init__(self, runs: dict[int, Run] | None = None) -> None:
        self.runs = runs or {}
        self._last_unplaced: int | None = None

    def store(self, event: Stored, is_block: Callable[[int], object]) -> Stored | None:
        """The blocks that these pages complete, or None if their parent is unknown."""
        ids = _page_ids(event.hashes)
        if not event.tokens:
            return event._replace(hashes=list[EngineHash](ids))
        start = self._start(event, is_block)
        if start is None:
            self._last_unplaced = ids[-1]
            return None
        pages, tokens = start.pages + pack_hashes(ids), start.tokens + event.tokens
        page_step = BLOCK_SIZE // event.block_size * HASH_BYTES
        token_step = BLOCK_SIZE * TOKEN_BYTES
        blocks: list[EngineHash] = []
        parent = start.parent_block
        if len(self.runs) > MAX_RUNS:
            self.runs = {}
        for block, offset in enumerate(range(0, len(pages), page_step)):
            own_tokens = tokens[block * token_step : (block + 1) * token_step]
            run = Run(parent, start.seed, pages[offset : offset + page_step], own_tokens)
            parent = int.from_bytes(run.pages[-HASH_BYTES:], "little")
            if event.tier is Tier.DEVICE:
                self.runs[parent] = run
            if len(own_tokens) == token_step:
                blocks.append(parent)
        whole = tokens[: len(blocks) * token_step]
        return Stored(blocks, start.parent_block, whole, BLOCK_SIZE, start.seed, event.tier)

    def remove(self, event: Removed) -> Removed:
        ids = _page_ids(event.hashes)
        if event.tier in (Tier.DEVICE, None):
            gone = set(ids)
            for last_page in gone & self.runs.keys():
                run = self.runs.pop(last_page)
                pages = unpack_hashes(run.pages)
                kept = next(place for place, page in enumerate(pages) if page in gone)
                if kept:
                    self.runs[pages[kept - 1]] = run.first(kept)
        return event._replace(hashes=list[EngineHash](ids))

    def _start(self, event: Stored, is_block: Callable[[int], object]) -> Run | None:
        """The part of a block that comes before the event's first page."""
        if event.parent is None:
            return Run(None, event.seed, b"", b"")
        [parent] = _page_ids([event.parent])
        run = self.runs.get(parent)
        if run is None and is_block(parent):
            # Only a lower tier holds it.
            return Run(parent, event.seed, b"", b"")
        if run is None:
            return None if parent == self._last_unplaced else self._search(parent)
        if len(run.tokens) == BLOCK_SIZE * TOKEN_BYTES:
            return Run(parent, run.seed, b"", b"")
        if event.tier is Tier.DEVICE:
            del self.runs[parent]
        return run

    def _search(self, page: int) -> Run | None:
        """Finds a branch point inside a block. A table of all pages would cost 100 bytes a token.

        Each branch copies the start of its block, so a popular one is among the newest runs.
        """
        needle = array("Q", [page]).tobytes()
        for run in reversed(self.runs.values()):
            if needle in run.pages and page in (pages := unpack_hashes(run.pages)):
                return run.first(pages.index(page) + 1)
        return None
