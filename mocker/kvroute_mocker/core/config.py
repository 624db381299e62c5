"""An engine's size and speed."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Timing:
    """How long work takes at a speed-up of 1."""

    prefill_base_ms: float = 16.5
    prefill_token_ms: float = 0.01518
    prefill_token_squared_ms: float = 4.21e-7
    decode_base_ms: float = 6.0
    decode_context_token_ms: float = 4e-5
    transfer_base_ms: float = 2.0
    # 128 KiB of KV a token, as in an 8B model, over a 200 Gbit/s link.
    transfer_token_ms: float = 0.00524

    def prefill_ms(self, tokens: int) -> float:
        per_token_ms = self.prefill_token_ms + self.prefill_token_squared_ms * tokens
        return self.prefill_base_ms + per_token_ms * tokens if tokens else 0.0

    def decode_ms(self, requests: int, context_tokens: int, passes: int = 1) -> float:
        """`passes` passes in a row, each of which adds a token to every request's context."""
        if not requests:
            return 0.0
        mean_context = context_tokens + requests * (passes - 1) / 2
        return passes * (self.decode_base_ms + self.decode_context_token_ms * mean_context)

    def transfer_ms(self, tokens: int) -> float:
        return self.transfer_base_ms + self.transfer_token_ms * tokens


@dataclass(frozen=True, slots=True)
class EngineConfig:
    """Sizes are per DP rank."""

    cache_tokens: int = 524_288
    block_size: int = 16
    dp_size: int = 1
    max_num_seqs: int = 256
    max_prefill_tokens: int = 8192
    speedup: float = 1.0
    timing: Timing = Timing()
    # A radix tree merges identical blocks, while vLLM keeps and announces every copy.
    merge_copies: bool = False
    # How long a finished prefill keeps its blocks for a decode worker, whatever the speed-up.
    hold_seconds: float = 30.0
    # Decode passes in which nothing else happens are run as one step, of at most this length.
    # No request's timing depends on it, only how often the listener hears of progress.
    max_step_seconds: float = math.inf

    @property
    def capacity_blocks(self) -> int:
        return self.cache_tokens // self.block_size
