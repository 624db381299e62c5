"""An engine's cache events, in one form for every dialect."""

from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from kvroute_common.wire import Tier

# An engine's own name for a block. It is only ever compared.
EngineHash = int | bytes
# What happened and what was skipped, by name. The sidecar's /metrics shows them.
Counts = Counter[str]

WHOLE_PROMPT = 2**62
MAX_BLOCK_SIZE = 2**20
# Stands in a block that also depends on something that no router can name, such as an embedding.
# No vocabulary has this id, so neither that block nor any below it can match a prompt.
OPAQUE_TOKEN = 2**32 - 1


class Stored(NamedTuple):
    """One more copy of each of a chain of blocks. No `tokens` means blocks announced before."""

    hashes: list[EngineHash]
    parent: EngineHash | None = None
    tokens: bytes = b""
    block_size: int = 0
    # The root of the chain, used when there is no parent.
    seed: int = 0
    tier: Tier = Tier.DEVICE
    # Hybrid models report each group of layers apart. `reach` is how many tokens back the group
    # attends, or 0 if it keeps too few blocks to follow.
    group: int | None = None
    reach: int = WHOLE_PROMPT
    # The LoRA adapter, and the engine's number for this load of it, if it gives one.
    adapter: str | None = None
    adapter_load: int | None = None


class Removed(NamedTuple):
    """One copy fewer of each block. No tier means every copy, wherever it is."""

    hashes: list[EngineHash]
    tier: Tier | None = Tier.DEVICE
    group: int | None = None


class Cleared(NamedTuple):
    keeps_lower_tiers: bool = False


class Sized(NamedTuple):
    host_blocks: int


Event = Stored | Removed | Cleared | Sized


class Batch(NamedTuple):
    events: list[Event]
    rank: int | None = None
    # Events that could not be read. What was left of them is in `events`.
    unreadable: int = 0


Decoder = Callable[[bytes, Counts], Batch]


def token_array(ids: list[Any]) -> "array[int]":
    """Engines mark images with wide ids, negative ones or digests, which all become opaque."""
    try:
        return array("I", ids)
    except (TypeError, OverflowError):
        return array("I", (i if type(i) is int and 0 <= i < 2**32 else OPAQUE_TOKEN for i in ids))


class MalformedError(ValueError):
    """Bytes from the engine that are not what its dialect sends."""
