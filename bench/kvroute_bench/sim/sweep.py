"""Runs of one trace that differ in policy, pool, speed and users."""

from collections.abc import Mapping
from typing import NamedTuple

from kvroute_bench.progress import progress_bar
from kvroute_bench.report import Summary
from kvroute_bench.sim.blocks import pooled_lru_hit_rate
from kvroute_bench.sim.run import simulate
from kvroute_bench.sim.scenario import Pool, Scenario
from kvroute_bench.traces import Trace
from kvroute_bench.traces.users import CROWD_STEPS, Crowd


class Point(NamedTuple):
    policy: str
    pool: Pool
    speed: float
    crowd: Crowd | None = None


class Sweep:
    """Shows progress, and runs each point only once."""

    def __init__(self, trace: Trace, base: Scenario) -> None:
        self._trace = trace
        self._base = base
        self._summaries: dict[Point, Summary] = {}
        self._pooled_by_size: dict[int, float] = {}

    def run(self, point: Point) -> Summary:
        if point not in self._summaries:
            scenario = self._base._replace(policy=point.policy, pool=point.pool, crowd=point.crowd)
            label = f"{point.policy}, workers={point.pool}, speed={point.speed:g}"
            label += f", users={point.crowd.users}" if point.crowd else ""
            steps = CROWD_STEPS if point.crowd else len(self._trace.requests)
            with progress_bar(label, steps) as step:
                summary = simulate(self._trace.sped_up(point.speed), scenario, step)
            summary.workers, summary.speed = str(point.pool), point.speed
            if not scenario.elasticity and not point.crowd:
                summary.pooled_lru_hit_rate = self._pooled(point.pool.size)
            self._summaries[point] = summary
        return self._summaries[point]

    def _pooled(self, workers: int) -> float:
        if workers not in self._pooled_by_size:
            cache_tokens = workers * max(self._base.cache_tokens, self._base.host_cache_tokens)
            rate = pooled_lru_hit_rate(self._trace, cache_tokens, self._base.block_size)
            self._pooled_by_size[workers] = round(rate, 4)
        return self._pooled_by_size[workers]


def labelled(results: Mapping[Point, Summary], name_pools: bool) -> dict[str, Summary]:
    """Names each run by its policy, and by whatever else differs between runs."""
    name_pools |= len({point.pool for point in results}) > 1
    many_speeds = len({point.speed for point in results}) > 1
    return {
        point.policy
        + (f", {point.pool} worker{'s' * (point.pool != Pool(1))}" if name_pools else "")
        + (f", {point.speed:g}x" if many_speeds else "")
        + (f", {point.crowd.users} users" if point.crowd else ""): summary
        for point, summary in results.items()
    }


def by_policy(results: Mapping[Point, Summary]) -> dict[str, Summary | list[Summary]]:
    """A policy's one run, or the list of its runs."""
    runs: dict[str, list[Summary]] = {}
    for point, summary in results.items():
        runs.setdefault(point.policy, []).append(summary)
    return {policy: each if len(each) > 1 else each[0] for policy, each in runs.items()}
