"""Everything about a simulation but its trace."""

from typing import Literal, NamedTuple

from kvroute_bench.traces.users import Crowd
from kvroute_common.wire import Role
from kvroute_mocker.core import DEFAULT_TIMING, Timing
from kvroute_operator.spec import Autoscaling
from kvroute_router.routing.settings import RoutingSettings

RemovalOrder = Literal["coldest", "youngest"]


class Pool(NamedTuple):
    """With `prefill_workers`, the other workers only decode."""

    workers: int
    prefill_workers: int = 0

    def __str__(self) -> str:
        return f"{self.prefill_workers}+{self.workers}".removeprefix("0+")

    @property
    def size(self) -> int:
        return self.prefill_workers + self.workers

    @property
    def roles(self) -> list[Role]:
        prefill: list[Role] = ["prefill"] * self.prefill_workers
        return prefill + ["decode" if prefill else "both"] * self.workers


class Elasticity(NamedTuple):
    autoscaling: Autoscaling
    startup_s: float = 120.0
    removes: RemovalOrder = "coldest"


class Scenario(NamedTuple):
    policy: str = "kv"
    pool: Pool = Pool(8)
    # For each worker.
    cache_tokens: int = 524_288
    block_size: int = 512
    # Workers take these in turn; 0.5 is half as fast as `timing`.
    worker_speeds: tuple[float, ...] = (1.0,)
    routers: int = 1
    routing: RoutingSettings = RoutingSettings()
    is_streaming: bool = True
    elasticity: Elasticity | None = None
    seed: int = 0
    timing: Timing = DEFAULT_TIMING
    host_cache_tokens: int = 0
    # None sends each request when the trace says.
    crowd: Crowd | None = None
