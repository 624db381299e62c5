"""What an engine tells its listener."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from kvroute_common.wire import Tier
from kvroute_mocker.core.request import Request


class Stored(NamedTuple):
    """New copies of `request`'s blocks, from block number `first` on."""

    rank: int
    hashes: Sequence[int]
    request: Request
    first: int
    tier: Tier = Tier.DEVICE

    @property
    def parent(self) -> int | None:
        return self.request.hashes[self.first - 1] if self.first else None


class Removed(NamedTuple):
    """One copy of each hash is gone. A chain's tail comes first."""

    rank: int
    hashes: Sequence[int]
    tier: Tier = Tier.DEVICE


class Moved(NamedTuple):
    """The blocks have left the other tier for this one."""

    rank: int
    hashes: Sequence[int]
    tier: Tier

    @property
    def source(self) -> Tier:
        return Tier.HOST if self.tier is Tier.DEVICE else Tier.DEVICE


class Cleared(NamedTuple):
    rank: int


KvEvent = Stored | Removed | Moved | Cleared


class Stage(Enum):
    """The life cycle of a hand-off."""

    # On the prefill side.
    HELD = auto()
    RELEASED = auto()
    EXPIRED = auto()
    # On the decode side.
    RESERVED = auto()
    RECEIVED = auto()


class PassMetrics(NamedTuple):
    """One rank's share of a pass, or the totals of several decode passes run as one step."""

    passes: int
    prefill_tokens: int
    decode_tokens: int
    batch_size: int
    queued_requests: int
    seconds: float
