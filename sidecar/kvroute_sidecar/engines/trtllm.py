"""TensorRT-LLM: events and load as JSON. Reading either drains it, so there can be one reader."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from kvroute_common.engines import TRTLLM
from kvroute_common.hashing import pack_tokens, root_seed
from kvroute_common.wire import Count, Load, Rank, Tier
from kvroute_sidecar.engines.base import (
    Dialect,
    Pages,
    RankReading,
    Reading,
    block_size,
    count,
    read_json,
    share,
)
from kvroute_sidecar.events import (
    OPAQUE_TOKEN,
    WHOLE_PROMPT,
    Batch,
    Counts,
    EngineHash,
    Event,
    MalformedError,
    Removed,
    Sized,
    Stored,
    token_array,
)

EVENTS_PATH = "/kv_cache_events"


class _Token(msgspec.Struct, gc=False):
    # Cache manager V2 gives an image's first token as a digest in hex.
    token_id: int | str
    token_extra_id: int = 0


class _Block(msgspec.Struct):
    block_hash: int | str
    tokens: list[_Token]
    cache_level: Count = 0
    cache_salt: str | None = None
    mm_keys: list[object] | None = None


class _Change(msgspec.Struct):
    old_value: Count
    new_value: Count


class _Data(msgspec.Struct):
    type: str
    parent_hash: int | str | None = None
    blocks: list[_Block] = []
    block_hashes: list[int | str] = []
    block_hash: int | str = 0
    cache_level: _Change | None = None
    lora_name: str | None = None
    lora_id: int | None = None
    num_blocks_per_cache_level: list[Count] = []


class _Header(msgspec.Struct):
    event_id: Count
    attention_dp_rank: Rank | None = None


class _Event(_Header, kw_only=True):
    data: _Data
    window_size: Count | None = None


class _Outline(msgspec.Struct):
    """What is left of an event that cannot be read whole."""

    data: dict[str, Any]


def _events(event: _Event, counts: Counts) -> Iterator[Event]:
    data, window = event.data, event.window_size
    if data.type == "stored":
        yield from _stores(data, window)
    elif data.type == "removed":
        yield Removed([_hash(each) for each in data.block_hashes], None, window)
    elif data.type == "updated":
        if move := data.cache_level:
            hashes = [_hash(data.block_hash)]
            yield Stored(hashes, tier=_tier(move.new_value), group=window)
            yield Removed(hashes, _tier(move.old_value), window)
    elif data.type == "created":
        yield Sized(sum(data.num_blocks_per_cache_level[1:2]))
    else:
        counts["unknown_events"] += 1


def _salvage(payload: bytes) -> list[Event]:
    """A store can be left out, but a block that was removed or moved must go."""
    try:
        data = read_json(payload, _Outline).data
    except MalformedError:
        return []
    listed = data.get("block_hashes")
    named = [data.get("block_hash"), *(listed if isinstance(listed, list) else ())]
    return [Removed([_hash(each) for each in named if isinstance(each, int | str)], None)]


def _hash(value: int | str) -> EngineHash:
    return value % 2**64 if isinstance(value, int) else value.encode()


def _tier(level: int) -> Tier:
    return Tier(min(level, Tier.DISK))


def _stores(data: _Data, window: int | None) -> Iterator[Stored]:
    """Blocks of one event can differ in level, and the last can be partial."""
    parent = None if data.parent_hash is None else _hash(data.parent_hash)
    adapter = data.lora_name or (f"\0{data.lora_id}" if data.lora_id else None)
    for (size, level), run in groupby(data.blocks, lambda b: (len(b.tokens), b.cache_level)):
        blocks = list(run)
        hashes = [_hash(block.block_hash) for block in blocks]
        tokens = b"".join(map(_tokens, blocks))
        seed = root_seed(adapter, blocks[0].cache_salt)
        yield Stored(
            hashes, parent, tokens, size, seed, _tier(level), window, window or WHOLE_PROMPT
        )
        parent = hashes[-1]


def _tokens(block: _Block) -> bytes:
    if block.mm_keys or any(token.token_extra_id for token in block.tokens):
        return pack_tokens([OPAQUE_TOKEN] * len(block.tokens))
    return token_array([token.token_id for token in block.tokens]).tobytes()


class _CacheStats(msgspec.Struct, rename="camel"):
    max_num_blocks: Count = 0
    used_num_blocks: Count | None = None
    tokens_per_block: Count = 0
    reused_blocks: Count | None = None
    missed_blocks: Count | None = None
    cache_hit_rate: float | None = None


class _BatchStats(msgspec.Struct, rename="camel"):
    num_ctx_tokens: Count | None = None


class _Iteration(msgspec.Struct, rename="camel"):
    num_active_requests: Count | None = None
    num_queued_requests: Count | None = None
    attention_dp_rank: Rank | None = None
    kv_cache_stats: _CacheStats | None = None
    inflight_batching_stats: _BatchStats | None = None


class Trtllm(Dialect):
    facts = TRTLLM
    events_hint = (
        "set kv_cache_config.event_buffer_max_size above 0 with enable_block_reuse on, "
        f"and let nothing else read {EVENTS_PATH}"
    )
    load_hint = "set enable_iter_perf_stats, and let nothing else read /metrics"
    # /metrics waits two seconds for a pass, on the loop that also serves requests.
    reading_stalls_when_idle = True
    events_path = EVENTS_PATH

    def __init__(self) -> None:
        self._ranks: dict[int, RankReading] = {}
        self._block_size = 0

    def split_polled(self, body: bytes) -> Iterator[tuple[int, int, bytes]]:
        for raw in read_json(body, list[msgspec.Raw]):
            payload = bytes(raw)
            header = read_json(payload, _Header)
            yield header.attention_dp_rank or 0, header.event_id, payload

    def decode_polled(self, payload: bytes, counts: Counts) -> Batch:
        try:
            return Batch(list(_events(read_json(payload, _Event), counts)))
        except MalformedError:
            return Batch(_salvage(payload), unreadable=1)

    def read(self, pages: Pages) -> Reading:
        """The page has a record for each pass since the last read, so none means an idle rank."""
        self._ranks = {rank: _idle(reading) for rank, reading in self._ranks.items()}
        passes = read_json(pages.get("/metrics", b"[]"), list[_Iteration])
        for rank, latest in {each.attention_dp_rank or 0: each for each in passes}.items():
            cache = latest.kv_cache_stats or _CacheStats()
            self._block_size = block_size(cache.tokens_per_block) or self._block_size
            self._ranks[rank] = _rank(latest, cache)
        return Reading(ranks=dict(self._ranks), block_size=self._block_size)


def _idle(reading: RankReading) -> RankReading:
    load = replace(
        reading.load, running_requests=0, waiting_requests=0, active_prefill_tokens=0, kv_usage=0.0
    )
    return replace(reading, load=load)


def _rank(latest: _Iteration, cache: _CacheStats) -> RankReading:
    used, reused, missed = cache.used_num_blocks, cache.reused_blocks, cache.missed_blocks
    total, size = cache.max_num_blocks, cache.tokens_per_block
    return RankReading(
        load=Load(
            running_requests=latest.num_active_requests,
            waiting_requests=latest.num_queued_requests,
            active_prefill_tokens=(latest.inflight_batching_stats or _BatchStats()).num_ctx_tokens,
            kv_usage=share(used / total) if total and used is not None else None,
            prefix_hit_tokens=None if reused is None else count(reused * size),
            prefix_query_tokens=None if missed is None else count((missed + (reused or 0)) * size),
            prefix_hit_rate=share(cache.cache_hit_rate),
        ),
        capacity_tokens=count(total * size) or 0,
    )
