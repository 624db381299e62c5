"""All that can be set on a mocker."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kvroute_common import wire
from kvroute_common.errors import UserError
from kvroute_mocker.core import DEFAULT_TIMING, EngineConfig, Timing
from kvroute_mocker.core.host import CopyingHostCache, HostCache, MovingHostCache

MAX_MODEL_LEN = 131_072
SGLANG_BOOTSTRAP_PORT = 8998
# Shorter than a pass at real speed, so only a sped-up stream gets several tokens in one write.
MAX_STEP_SECONDS = 0.004


class Habits(NamedTuple):
    """Where an engine's cache and hand-offs differ from the others'."""

    merges_copies: bool = True
    host_cache: type[HostCache] = CopyingHostCache
    handoff_seconds: float = 30.0
    # If not 0, both workers get the request at once, and meet at this port of the prefill worker.
    rendezvous_port: int = 0


HABITS: dict[wire.Engine, Habits] = {
    "vllm": Habits(merges_copies=False),
    "sglang": Habits(handoff_seconds=300.0, rendezvous_port=SGLANG_BOOTSTRAP_PORT),
    "trtllm": Habits(host_cache=MovingHostCache),
}


@dataclass(frozen=True, kw_only=True)
class MockerConfig:
    """Port 0, also in a ZMQ address, lets the kernel choose. None means the engine's default."""

    model: str = "mock"
    engine: wire.Engine = "vllm"
    role: wire.Role = "both"
    adapters: tuple[str, ...] = ()
    tokenizer: str = "builtin"
    chat_template: Path | None = None

    host: str = "127.0.0.1"
    port: int = 0
    api_key: str | None = None
    events: str | None = None
    events_connect: bool = False
    replay: str | None = None
    buffer_steps: int = 10_000
    bootstrap_port: int | None = None
    handoff_seconds: float | None = None

    block_size: int = 16
    cache_tokens: int = 524_288
    host_cache_tokens: int = 0
    dp_size: int = 1
    max_num_seqs: int = 256
    max_model_len: int | None = None
    timing: Timing = DEFAULT_TIMING
    speedup: float = 1.0
    startup_seconds: float = 0.0

    def __post_init__(self) -> None:
        if self.usable_tokens < 2:
            raise UserError(
                f"--cache-tokens {self.cache_tokens} is too small for blocks of {self.block_size}"
            )
        if (self.max_model_len or 0) > self.usable_tokens:
            raise UserError(
                f"--max-model-len {self.max_model_len} does not fit a cache of "
                f"{self.usable_tokens} tokens: lower it, or raise --cache-tokens"
            )
        if self.events is None and (self.replay or self.events_connect):
            raise UserError("--replay and --events-connect need --events")
        if self.model in self.adapters:
            raise UserError(f"--adapter {self.model} has the name of the base model")

    @property
    def habits(self) -> Habits:
        return HABITS[self.engine]

    @property
    def usable_tokens(self) -> int:
        return self.cache_tokens - self.cache_tokens % self.block_size

    @property
    def context_tokens(self) -> int:
        return self.max_model_len or min(MAX_MODEL_LEN, self.usable_tokens)

    @property
    def handoff_timeout_seconds(self) -> float:
        return self.handoff_seconds or self.habits.handoff_seconds

    @property
    def side_channel_port(self) -> int | None:
        """Where other workers fetch KV, if they can. Only SGLang's is known beforehand."""
        if self.role == "both" or (self.habits.rendezvous_port and self.role == "decode"):
            return None
        if self.bootstrap_port is not None:
            return self.bootstrap_port
        return self.habits.rendezvous_port

    def engine_config(self) -> EngineConfig:
        return EngineConfig(
            cache_tokens=self.cache_tokens,
            host_cache_tokens=self.host_cache_tokens,
            host_cache=self.habits.host_cache,
            block_size=self.block_size,
            dp_size=self.dp_size,
            max_num_seqs=self.max_num_seqs,
            timing=self.timing,
            speedup=self.speedup,
            merge_copies=self.habits.merges_copies,
            hold_seconds=self.handoff_timeout_seconds,
            max_step_seconds=MAX_STEP_SECONDS,
        )
