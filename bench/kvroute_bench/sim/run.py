"""Feeds a trace to a cluster until every request has ended."""

from collections.abc import Callable

from kvroute_bench.report import Summary
from kvroute_bench.sim.autoscaling import POLL_S, SimAutoscaler
from kvroute_bench.sim.blocks import block_hashes
from kvroute_bench.sim.cluster import Cluster
from kvroute_bench.sim.flight import Flight
from kvroute_bench.sim.scenario import Scenario
from kvroute_bench.traces import Trace


def simulate(
    trace: Trace, scenario: Scenario, on_done: Callable[[], None] = lambda: None
) -> Summary:
    """`on_done` is called as each request ends. The same arguments give the same result."""
    return play(trace, Cluster(scenario), on_done)


def play(trace: Trace, cluster: Cluster, on_done: Callable[[], None] = lambda: None) -> Summary:
    clock, requests = cluster.clock, trace.requests
    elasticity = cluster.scenario.elasticity
    started = ended = 0

    def arrive() -> None:
        nonlocal started
        request = requests[started]
        started += 1
        if started < len(requests):
            clock.at(requests[started].arrival_s, arrive)
        hashes = block_hashes(request, trace.chunk_tokens, cluster.scenario.block_size)
        Flight(cluster, request, hashes, end).start()

    def end() -> None:
        nonlocal ended
        ended += 1
        on_done()
        if ended == started < len(requests) and not elasticity:
            clock.quiet_until = requests[started].arrival_s

    if elasticity:
        for role in dict.fromkeys(cluster.scenario.pool.roles):
            clock.at(0, clock.repeat, POLL_S, SimAutoscaler(cluster, role, elasticity).poll)
    clock.at(requests[0].arrival_s, arrive)
    clock.run(lambda: ended == len(requests))
    summary = cluster.tally.summary(clock.now)
    summary.gpu_hours = round(cluster.gpu_hours, 3)
    if elasticity or cluster.scenario.pool.prefill_workers:
        # These workers are not meant to do equal amounts of prefill.
        summary.imbalance = None
    return summary
