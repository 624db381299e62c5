"""The msgpack batches that engines publish over ZeroMQ, decoded by shape and not by version.

Events began as arrays that grew with each release, and then became maps. vLLM and SGLang agree on
the first seven positions, and TensorRT-LLM's publisher copies vLLM's maps.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from kvroute_common.hashing import media_token, root_seed
from kvroute_common.wire import MALFORMED, Tier
from kvroute_sidecar.events import (
    MAX_BLOCK_SIZE,
    OPAQUE_TOKEN,
    WHOLE_PROMPT,
    Batch,
    Cleared,
    Counts,
    EngineHash,
    Event,
    MalformedError,
    Removed,
    Stored,
    token_array,
)

T = TypeVar("T")
Fields = dict[str, Any]

SEQ_BYTES = 8
END_OF_REPLAY = 2**64 - 1

_POSITIONS = {
    "BlockStored": (
        "type",
        "block_hashes",
        "parent_block_hash",
        "token_ids",
        "block_size",
        "lora_id",
        "medium",
        "lora_name",
        "extra_keys",
        "group_idx",
        "kv_cache_spec_kind",
        "kv_cache_spec_sliding_window",
    ),
    "BlockRemoved": ("type", "block_hashes", "medium", "group_idx"),
    "AllBlocksCleared": ("type",),
}
_KNOWN_FIELDS = frozenset(_POSITIONS["BlockStored"]) | {
    "locality",
    "ownership",
    "session_id",
    "lookahead_token_ids",
    "cache_salt",
    "request_cache_salt",
    "mm_routing_spans",
}
_TIERS: dict[str | None, Tier] = {
    **dict.fromkeys((None, "GPU"), Tier.DEVICE),
    **dict.fromkeys(("CPU", "CPU_PINNED"), Tier.HOST),
    **dict.fromkeys(("STORAGE", "FS", "OBJ", "DISK", "EXTERNAL"), Tier.DISK),
}
# The groups that keep every block of a prompt. Releases before groups name no kind.
_FULL_KINDS = frozenset((None, "full_attention", "mla_attention", "sink_full_attention"))
_HASH_TYPES = frozenset((int, bytes))

_UNREADABLE = (*MALFORMED, TypeError, ValueError, LookupError, OverflowError)
_ALL_CLEARED = Cleared()


class _Batch(msgspec.Struct, array_like=True):
    time: msgspec.Raw
    events: list[msgspec.Raw]
    rank: int | None = None


_decode_batch = msgspec.msgpack.Decoder(_Batch).decode
_decode = msgspec.msgpack.Decoder().decode


def split_frames(frames: Sequence[bytes], is_reply: bool = True) -> tuple[int, bytes]:
    """The sequence number and payload, whatever comes before them. Only a reply has an end."""
    if len(frames) < 2 or len(frames[-2]) != SEQ_BYTES:
        raise MalformedError("the frames hold no sequence number")
    seq = int.from_bytes(frames[-2], "big")
    if seq >= 2**63 and not (is_reply and seq == END_OF_REPLAY):
        raise MalformedError("the sequence number is out of range")
    return seq, frames[-1]


def replay_request(start: int) -> list[bytes]:
    return [b"", start.to_bytes(SEQ_BYTES, "big")]


def decode_batch(payload: bytes, counts: Counts, cleared: Cleared = _ALL_CLEARED) -> Batch:
    """Raises MalformedError for bytes that are no batch. An odd event is only counted."""
    try:
        batch = _decode_batch(payload)
    except MALFORMED as error:
        # The error's own text could quote a prompt.
        raise MalformedError(f"not a batch of KV events ({type(error).__name__})") from error
    events: list[Event] = []
    unreadable = 0
    for raw in batch.events:
        fields: Fields = {}
        try:
            fields = _fields(_decode(raw), counts)
            event = _event(fields, counts, cleared)
        except _UNREADABLE:
            unreadable += 1
            event = _salvage(fields)
        last = events[-1] if events else None
        # vLLM sends an event for each block that it evicts, and for each chunk that it offloads.
        if type(event) is Removed and type(last) is Removed:
            if last.tier is event.tier and last.group == event.group:
                last.hashes.extend(event.hashes)
                continue
        elif (
            type(event) is Stored
            and type(last) is Stored
            and last[1:] == event[1:]
            and not event.tokens
        ):
            last.hashes.extend(event.hashes)
            continue
        if event is not None:
            events.append(event)
    return Batch(events, batch.rank, unreadable)


def _salvage(fields: Fields) -> Removed | None:
    """A store can be left out, but whatever a removal names must go, from every tier."""
    hashes = fields.get("block_hashes")
    if fields.get("type") != "BlockRemoved" or type(hashes) is not list:
        return None
    return Removed([_hash(each) for each in hashes if type(each) in (int, bytes, str)], None)


def _typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError
    return value


def _optional(value: Any, kind: type[T]) -> T | None:
    return None if value is None else _typed(value, kind)


def _hash(value: Any) -> EngineHash:
    return value if type(value) in _HASH_TYPES else _typed(value, str).encode()


def _fields(raw: Any, counts: Counts) -> Fields:
    if type(raw) is dict:
        if not _KNOWN_FIELDS.issuperset(raw):
            counts["unknown_fields"] += 1
        return raw
    names = _POSITIONS.get(_typed(raw, list)[0], ("type",))
    if len(raw) > len(names):
        counts["unknown_fields"] += 1
    fields = dict(zip(names, raw, strict=False))
    if type(fields.get("lora_name")) is dict:
        # Two releases of SGLang put {"cache_salt": ...} where vLLM has the adapter.
        fields["cache_salt"] = fields.pop("lora_name").get("cache_salt")
    return fields


def _event(fields: Fields, counts: Counts, cleared: Cleared) -> Event | None:
    kind = _typed(fields["type"], str)
    if kind == "AllBlocksCleared":
        return cleared
    if kind not in _POSITIONS:
        counts["unknown_events"] += 1
        return None
    tier = Tier.DISK if fields.get("ownership") else _TIERS.get(fields.get("medium"))
    if tier is None or fields.get("locality") == "REMOTE":
        counts["unknown_medium_events"] += 1
        return None
    hashes: list[EngineHash] = _typed(fields["block_hashes"], list)
    if not _HASH_TYPES.issuperset(map(type, hashes)):
        hashes = [_hash(each) for each in hashes]
    group = _optional(fields.get("group_idx"), int)
    if kind == "BlockRemoved":
        return Removed(hashes, tier, group)
    return _stored(fields, hashes, tier, group)


def _stored(fields: Fields, hashes: list[EngineHash], tier: Tier, group: int | None) -> Stored:
    parent = fields.get("parent_block_hash")
    parent = None if parent is None else _hash(parent)
    size = _optional(fields.get("block_size"), int) or 0
    if not 0 <= size <= MAX_BLOCK_SIZE:
        raise ValueError
    ids = _optional(fields.get("token_ids"), list) or []
    # With EAGLE, SGLang keys its cache on pairs of a token and its successor.
    tokens = token_array([pair[0] for pair in ids] if ids and type(ids[0]) is list else ids)

    adapter = _optional(fields.get("lora_name"), str)
    salt = _optional(fields.get("cache_salt"), str)
    marks = {0: OPAQUE_TOKEN} if fields.get("mm_routing_spans") else {}
    for block, entry in enumerate(_optional(fields.get("extra_keys"), list) or ()):
        if entry:
            keys = _typed(entry, list)[adapter is not None :]
            if parent is None and block == 0 and keys and type(keys[-1]) is str:
                salt = keys.pop()
            marks |= _marks(keys, adapter, block * size, size)
    for place, token in marks.items():
        if place < len(tokens):
            tokens[place] = token
    if adapter is None and fields.get("lora_id"):
        # The id means nothing outside the engine, so these blocks must match no request.
        adapter = f"\0{fields['lora_id']}"
    reach = WHOLE_PROMPT if fields.get("kv_cache_spec_kind") in _FULL_KINDS else 0
    seed, load = root_seed(adapter, salt), _optional(fields.get("lora_id"), int)
    return Stored(hashes, parent, tokens.tobytes(), size, seed, tier, group, reach, adapter, load)


def _marks(keys: list[Any], adapter: str | None, start: int, size: int) -> dict[int, int]:
    """By place, the tokens that stand for what else the block at `start` depends on.

    vLLM's keys are untagged: the adapter on every block, then media, then on the prompt's first
    block the salt, then a digest of prompt embeddings. A media item is its identifier and its
    offset from the block, which is negative if an earlier block already bears its mark.
    """
    marks = {}
    for key in keys:
        match key:
            case [str(identifier), int(offset)] if offset < size:
                if offset >= 0:
                    own = identifier.removeprefix(f"{adapter}:") if adapter else identifier
                    marks[start + offset] = media_token(own)
            case _:
                return {start: OPAQUE_TOKEN}
    return marks
