"""Messages between sidecars and routers, as msgpack maps.

Releases one apart must understand each other. So a new field has a default, no field changes its
meaning, and a reader ignores fields that it does not know. Block hashes travel packed, as
little-endian u64.
"""

from enum import IntEnum
from typing import Annotated, Literal

import msgspec

Engine = Literal["vllm", "sglang", "trtllm"]
Role = Literal["both", "prefill", "decode"]
WorkerState = Literal["ready", "draining", "unhealthy"]

HASH_BYTES = 8
HEARTBEAT_SECONDS = 1.0
MAX_RANKS = 256
MAX_NAME_LENGTH = 253
MAX_VERSION_LENGTH = 64
# Values of `Heartbeat.hash_scheme`. Each hashes text alike, and matches all that the last did.
TEXT_HASHES = 0
MEDIA_HASHES = 1

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]


class Tier(IntEnum):
    DEVICE = 0
    HOST = 1
    DISK = 2


def check_packed(*packed: bytes) -> None:
    if any(len(hashes) % HASH_BYTES for hashes in packed):
        raise ValueError("packed hashes must be a whole number of 8-byte values")


class Load(msgspec.Struct, frozen=True, omit_defaults=True):
    """One rank's load, as its engine reports it. None means unknown, never zero."""

    running_requests: Count | None = None
    waiting_requests: Count | None = None
    used_blocks: Count | None = None
    active_decode_blocks: Count | None = None
    active_prefill_tokens: Count | None = None
    kv_usage: Share | None = None
    preemptions: Count | None = None
    # Totals since the engine started, in tokens. SGLang gives only the latest rate.
    prefix_hit_tokens: Count | None = None
    prefix_query_tokens: Count | None = None
    prefix_hit_rate: Share | None = None


class Delta(msgspec.Struct, frozen=True, omit_defaults=True, tag="delta"):
    """A change to one rank's cache. Apply `cleared`, then `removed`, then `stored`.

    `seq` counts a rank's deltas within an epoch, from 1. `cleared` empties every tier.
    """

    worker: Name
    rank: Rank
    epoch: Count
    seq: Count
    tier: Tier = Tier.DEVICE
    cleared: bool = False
    removed: bytes = b""
    stored: bytes = b""

    def __post_init__(self) -> None:
        check_packed(self.removed, self.stored)


class LoadReport(msgspec.Struct, frozen=True, tag="load"):
    worker: Name
    rank: Rank
    load: Load


class TierDigest(msgspec.Struct, frozen=True):
    """How many blocks a tier holds, and the XOR of their hashes."""

    tier: Tier
    blocks: Count
    xor: int


class RankState(msgspec.Struct, frozen=True, omit_defaults=True):
    """A rank as it stood after delta `seq` (0: none was sent). Empty tiers have no digest."""

    rank: Rank
    epoch: Count
    seq: Count
    digests: tuple[TierDigest, ...] = ()
    complete: bool = True
    capacity_blocks: Count = 0
    load: Load = Load()
    # The size of the host-memory tier, or if the engine does not tell, the most that it has held.
    host_capacity_blocks: Count = 0


class Heartbeat(msgspec.Struct, frozen=True, omit_defaults=True, tag="heartbeat"):
    """All that a router needs to discover a worker and to check its copy of the cache."""

    worker: Name
    url: Annotated[str, msgspec.Meta(pattern=r"\Ahttps?://[!-~]{1,2000}\Z")]
    engine: Engine
    ranks: Annotated[tuple[RankState, ...], msgspec.Meta(min_length=1, max_length=MAX_RANKS)]
    # Served names of the base model, then those of its LoRA adapters.
    models: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    # Adapters that the sidecar has yet to load.
    pending_adapters: tuple[str, ...] = ()
    # The engine's model id or folder, from which a router can load the tokenizer.
    model_source: str = ""
    max_model_len: Count = 0
    role: Role = "both"
    state: WorkerState = "ready"
    # Tokens per hashed block; 0 until known.
    block_size: Annotated[int, msgspec.Meta(ge=0, le=2**20)] = 0
    # False when the sidecar has no source of KV events, so routers must guess the cache.
    has_events: bool = True
    # Why the sidecar doubts its own view, in words for the person on call; empty when it does not.
    problem: Annotated[str, msgspec.Meta(max_length=1000)] = ""
    # On the engine's host: the sidecar's /readyz, and SGLang's prefill bootstrap server.
    sidecar_port: Port = 0
    bootstrap_port: Port = 0
    # With TEXT_HASHES no block matches from an image on. With MEDIA_HASHES such blocks are hashed
    # with `hashing.media_token`.
    hash_scheme: Count = TEXT_HASHES
    # The engine's release, as it gives it; empty if it does not.
    engine_version: Annotated[str, msgspec.Meta(max_length=MAX_VERSION_LENGTH)] = ""


class Goodbye(msgspec.Struct, frozen=True, tag="goodbye"):
    """The worker has drained and is leaving. A sidecar that merely stops does not send it."""

    worker: Name


class SnapshotRequest(msgspec.Struct, frozen=True, omit_defaults=True):
    """Asks for a page. The first request names no snapshot; later ones repeat the reply's id."""

    rank: Rank
    snapshot_id: Count = 0
    page: Count = 0


class SnapshotPage(msgspec.Struct, frozen=True, omit_defaults=True, tag="page"):
    """Part of a rank's cache as it stood after delta `seq`. An empty cache has one empty page."""

    snapshot_id: Count
    epoch: Count
    seq: Count
    page: Count
    page_count: Count
    tier: Tier = Tier.DEVICE
    blocks: bytes = b""

    def __post_init__(self) -> None:
        check_packed(self.blocks)


class SnapshotRefused(msgspec.Struct, frozen=True, tag="refused"):
    """The snapshot has expired, the rank is unknown or the sidecar is busy: start again."""

    reason: str


WorkerMessage = Delta | LoadReport | Heartbeat | Goodbye
SnapshotReply = SnapshotPage | SnapshotRefused

# Each decoder raises one of MALFORMED on bytes that are not its message.
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
encode = msgspec.msgpack.Encoder().encode
decode_worker_message = msgspec.msgpack.Decoder[WorkerMessage](WorkerMessage).decode
decode_snapshot_request = msgspec.msgpack.Decoder(SnapshotRequest).decode
decode_snapshot_reply = msgspec.msgpack.Decoder[SnapshotReply](SnapshotReply).decode
