"""Feeds a trace to a cluster: on its own schedule until every request has ended, or by users."""

from collections.abc import Callable

from kvroute_bench.report import Summary
from kvroute_bench.sim.autoscaling import POLL_S, SimAutoscaler
from kvroute_bench.sim.blocks import block_hashes
from kvroute_bench.sim.cluster import Cluster
from kvroute_bench.sim.flight import Flight
from kvroute_bench.sim.players import Player
from kvroute_bench.sim.scenario import Scenario
from kvroute_bench.traces import Trace
from kvroute_bench.traces.users import CROWD_STEPS, Crowd, Sessions


def simulate(
    trace: Trace, scenario: Scenario, on_done: Callable[[], None] = lambda: None
) -> Summary:
    """The same arguments give the same result.

    `on_done` is called as each request ends, or with a crowd, CROWD_STEPS times.
    """
    return play(trace, Cluster(scenario), on_done)


def play(trace: Trace, cluster: Cluster, on_done: Callable[[], None] = lambda: None) -> Summary:
    clock, scenario = cluster.clock, cluster.scenario
    if scenario.elasticity:
        for role in dict.fromkeys(scenario.pool.roles):
            autoscaler = SimAutoscaler(cluster, role, scenario.elasticity)
            clock.at(0, clock.repeat, POLL_S, autoscaler.poll)
    if scenario.crowd:
        summary = _play_by_users(trace, cluster, scenario.crowd, on_done)
    else:
        summary = _play_on_schedule(trace, cluster, on_done)
    summary.gpu_hours = round(cluster.gpu_hours, 3)
    if scenario.elasticity or scenario.pool.prefill_workers:
        # These workers are not meant to do equal amounts of prefill.
        summary.imbalance = None
    return summary


def _play_on_schedule(trace: Trace, cluster: Cluster, on_done: Callable[[], None]) -> Summary:
    clock, requests = cluster.clock, trace.requests
    started = ended = 0

    def arrive() -> None:
        nonlocal started
        request = requests[started]
        started += 1
        if started < len(requests):
            clock.at(requests[started].arrival_s, arrive)
        hashes = block_hashes(request, trace, cluster.scenario.block_size)
        Flight(cluster, request, hashes, end).start()

    def end() -> None:
        nonlocal ended
        ended += 1
        on_done()
        if ended == started < len(requests) and not cluster.scenario.elasticity:
            clock.quiet_until = requests[started].arrival_s

    clock.at(requests[0].arrival_s, arrive)
    clock.run(lambda: ended == len(requests))
    return cluster.tally.summary(clock.now)


def _play_by_users(
    trace: Trace, cluster: Cluster, crowd: Crowd, on_step: Callable[[], None]
) -> Summary:
    clock = cluster.clock
    users = Sessions(trace).users(crowd, cluster.scenario.seed)
    players = [Player(cluster, trace, user) for user in users]
    clock.at(crowd.warm_up_s, cluster.tally.end_warm_up)
    for step in range(1, CROWD_STEPS + 1):
        clock.at(crowd.seconds * (step / CROWD_STEPS), on_step)
    clock.run(lambda: clock.now >= crowd.seconds)
    waits_s = [wait for player in players if (wait := player.unfinished_ttft_s()) is not None]
    return cluster.tally.crowd_summary(crowd, waits_s)
