"""One sequence on its way through an engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any


class Handoff(Enum):
    NONE = auto()
    # Prefill only: after the last output token the blocks are held until a cancel or a timeout.
    SEND = auto()
    # Decode only: blocks are reserved and filled by a transfer, then all output is generated here.
    RECEIVE = auto()


@dataclass(slots=True, eq=False)
class Block:
    """One physical copy of a full block."""

    hash: int
    users: int = 1


@dataclass(slots=True)
class DecodeClock:
    """Counts a rank's decode passes, so that a pass need not visit its requests."""

    passes: int = 0


@dataclass(slots=True, eq=False)
class Request:
    """`hashes` is the chain over the whole blocks of the prompt and then of the output.

    It may stop early: blocks with no hash take room but are never cached.
    """

    prompt_tokens: int
    output_tokens: int
    hashes: Sequence[int] = ()
    rank: int = 0
    handoff: Handoff = Handoff.NONE
    # False makes a RECEIVE wait, with its blocks reserved, for `Engine.source_ready`.
    source_is_ready: bool = True
    # The caller's own.
    context: Any = None

    # Tokens reused at admission, from the GPU or the host.
    cached_tokens: int = field(default=0, init=False)
    finished: bool = field(default=False, init=False)

    # The rest is the scheduler's.
    preempted: bool = field(default=False, init=False)
    prefilled_tokens: int = field(default=0, init=False)
    blocks: list[Block] = field(default_factory=list, init=False, repr=False)
    unhashed_blocks: int = field(default=0, init=False)
    # How many blocks after its GPU hits the host held, at admission.
    host_blocks: int = field(default=0, init=False)
    generated_offset: int = field(default=0, init=False)
    clock: DecodeClock | None = field(default=None, init=False)
    wake_ticket: int = field(default=-1, init=False)

    @property
    def generated(self) -> int:
        """Output tokens so far."""
        return self.generated_offset + (self.clock.passes if self.clock else 0)

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.generated

    @property
    def allocated_blocks(self) -> int:
        return len(self.blocks) + self.unhashed_blocks
