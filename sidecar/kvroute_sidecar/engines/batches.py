"""The msgpack batches that engines publish over ZeroMQ, decoded by shape and not by version.

Events began as arrays that grew with each release, and then became maps. vLLM and SGLang agree on
the first seven positions, and TensorRT-LLM's publisher copies vLLM's maps.
"""

from array import array
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from kvroute_common.hashing import root_seed
from kvroute_common.wire import MALFORMED, Tier
from kvroute_sidecar.engines.base import MAX_BLOCK_SIZE
from kvroute_sidecar.events import (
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


def decode_batch(payload: bytes, counts: Counts) -> Batch:
    """Unknown events, fields and media are counted and skipped. Anything else odd is an error."""
    try:
        batch = _typed(_decode(payload), list)
        events: list[Event] = []
        for raw in _typed(batch[1], list):
            event = _event(_fields(raw, counts), counts)
            last = events[-1] if events else None
            if isinstance(event, Removed) and isinstance(last, Removed) and last[1:] == event[1:]:
                # vLLM sends an event for each block that it evicts.
                last.hashes.extend(event.hashes)
            elif event is not None:
                events.append(event)
        return Batch(events, _optional(batch[2], int) if len(batch) > 2 else None)
    except (*MALFORMED, TypeError, ValueError, LookupError, OverflowError) as error:
        # The error's own text could quote a prompt.
        raise MalformedError(f"not a batch of KV events ({type(error).__name__})") from error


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


def _event(fields: Fields, counts: Counts) -> Event | None:
    kind = _typed(fields["type"], str)
    if kind == "AllBlocksCleared":
        return Cleared()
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
    tokens = array("I", [pair[0] for pair in ids] if ids and type(ids[0]) is list else ids)

    adapter = _optional(fields.get("lora_name"), str)
    salt, opaque_block = _read_extra_keys(fields, adapter, at_root=parent is None)
    if opaque_block is not None and opaque_block * size < len(tokens):
        tokens[opaque_block * size] = OPAQUE_TOKEN
    if adapter is None and fields.get("lora_id"):
        # The id means nothing outside the engine, so these blocks must match no request.
        adapter = f"\0{fields['lora_id']}"
    reach = WHOLE_PROMPT if fields.get("kv_cache_spec_kind") in _FULL_KINDS else 0
    seed, load = root_seed(adapter, salt), _optional(fields.get("lora_id"), int)
    return Stored(hashes, parent, tokens.tobytes(), size, seed, tier, group, reach, adapter, load)


def _read_extra_keys(
    fields: Fields, adapter: str | None, at_root: bool
) -> tuple[str | None, int | None]:
    """The cache salt, and the first block that depends on more than its tokens, adapter and salt.

    vLLM's keys are untagged: the adapter on every block, then media, then on the prompt's first
    block the salt, then a digest of prompt embeddings.
    """
    salt = _optional(fields.get("cache_salt"), str)
    if fields.get("mm_routing_spans"):
        return salt, 0
    for block, entry in enumerate(_optional(fields.get("extra_keys"), list) or ()):
        if not entry:
            continue
        keys = _typed(entry, list)[adapter is not None :]
        if at_root and block == 0 and keys and type(keys[-1]) is str:
            salt = keys.pop()
        if keys:
            return salt, block
    return salt, None
