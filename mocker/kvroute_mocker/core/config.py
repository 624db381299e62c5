"""An engine's size and speed."""

import math
from dataclasses import dataclass

from kvroute_mocker.core.host import CopyingHostCache, HostCache
from kvroute_mocker.core.timing import DEFAULT_TIMING, Timing


@dataclass(frozen=True, slots=True)
class EngineConfig:
    """Sizes are per DP rank."""

    cache_tokens: int = 524_288
    block_size: int = 16
    dp_size: int = 1
    max_num_seqs: int = 256
    max_prefill_tokens: int = 8192
    speedup: float = 1.0
    timing: Timing = DEFAULT_TIMING
    # A radix tree merges identical blocks, while vLLM keeps and announces every copy.
    merge_copies: bool = False
    # How long a finished prefill keeps its blocks for a decode worker, whatever the speed-up.
    hold_seconds: float = 30.0
    # Decode passes in which nothing else happens are run as one step, of at most this length.
    # No request's timing depends on it, only how often the listener hears of progress.
    max_step_seconds: float = math.inf
    host_cache_tokens: int = 0
    host_cache: type[HostCache] = CopyingHostCache

    @property
    def capacity_blocks(self) -> int:
        return self.cache_tokens // self.block_size

    @property
    def host_capacity_blocks(self) -> int:
        return self.host_cache_tokens // self.block_size
