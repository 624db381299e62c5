"""What the `kv` policy must achieve, in virtual time, with its defaults."""

import random

import pytest

from kvroute_bench.sim import Pool, Scenario, simulate
from kvroute_bench.sim.blocks import pooled_lru_hit_rate
from kvroute_bench.sim.cluster import Cluster
from kvroute_bench.sim.run import play
from kvroute_bench.traces import Request, Trace, load_trace
from kvroute_bench.traces.users import Crowd
from kvroute_router.routing.policies import POLICIES
from kvroute_router.routing.settings import RoutingSettings

# One worker prefills about 100 of the hot workload's requests a second.
TWICE_ONE_WORKER = 200


def test_a_hot_prefix_spreads_over_every_worker_and_to_one_that_joins():
    trace = load_trace("hot", limit=1200)
    rush = Trace(trace.requests[1:]).at_rate(TWICE_ONE_WORKER)
    trace = Trace(
        [trace.requests[0], *(r._replace(arrival_s=r.arrival_s + 1) for r in rush.requests)]
    )

    def run(policy):
        cluster = Cluster(Scenario(policy=policy, pool=Pool(4)))
        cluster.clock.at(trace.duration_s / 2, cluster.add_worker, "both")
        return play(trace, cluster)

    kv, least_loaded = run("kv"), run("least-loaded")
    assert len(kv.requests_by_worker) == 5
    assert min(kv.requests_by_worker.values()) > 1200 / 5 / 3
    assert kv.ttft_p90_ms <= least_loaded.ttft_p90_ms
    assert kv.ttft_p99_ms <= least_loaded.ttft_p99_ms


def test_a_burst_of_siblings_stays_together_before_any_event_has_come():
    prefix = tuple(range(32))
    trace = Trace([Request(0, 33 * 512, 50, (*prefix, 100 + number)) for number in range(4)])
    summary = simulate(trace, Scenario())
    assert max(summary.requests_by_worker.values()) == 4
    assert summary.hit_rate == round(3 * 32 / (4 * 33), 4)


def test_a_burst_of_strangers_through_two_routers_spreads_evenly():
    trace = Trace(
        [request._replace(arrival_s=0) for request in load_trace("none", limit=200).requests]
    )
    counts = simulate(trace, Scenario(routers=2)).requests_by_worker.values()
    assert 22 <= min(counts) <= max(counts) <= 28


@pytest.fixture(scope="module")
def chat():
    trace = load_trace("chat", limit=700)
    return trace, simulate(trace, Scenario())


def test_conversations_stay_with_their_cache(chat):
    trace, kv = chat
    assert kv.hit_rate >= 0.96 * pooled_lru_hit_rate(trace, 8 * 524_288, 512)
    assert kv.ttft_mean_ms < 0.6 * simulate(trace, Scenario(policy="least-loaded")).ttft_mean_ms


@pytest.mark.parametrize("options", [{"is_streaming": False}, {"routers": 3}], ids=str)
def test_little_is_lost_without_streams_or_with_replicas(chat, options):
    trace, kv = chat
    other = simulate(trace, Scenario(**options))
    assert other.hit_rate >= 0.97 * kv.hit_rate
    assert other.ttft_mean_ms <= 1.1 * kv.ttft_mean_ms


def test_three_routers_lose_little_when_requests_come_in_bursts():
    trace = load_trace("none", limit=800).at_rate(8)
    trace = Trace([r._replace(arrival_s=r.arrival_s // 0.5 * 0.5) for r in trace.requests])
    one, three = (simulate(trace, Scenario(routers=count)) for count in (1, 3))
    assert three.ttft_mean_ms <= 1.1 * one.ttft_mean_ms


def test_learning_which_workers_are_slow_lowers_ttft(chat):
    trace, _ = chat
    learning, blind = (
        simulate(trace, Scenario(worker_speeds=(1, 0.5), routing=RoutingSettings(learn_speed=on)))
        for on in (True, False)
    )
    assert learning.ttft_mean_ms < 0.95 * blind.ttft_mean_ms


@pytest.mark.parametrize(("shared_chunks", "per_second"), [(1, 0.5), (59, 0.5), (24, 100)])
def test_a_shared_system_prompt_costs_no_hits_at_any_rate(shared_chunks, per_second):
    """The conversations fit in the pool, and in no one worker."""
    rng = random.Random(1)
    requests = []
    for number, chat in enumerate([*range(32), *rng.choices(range(32), k=128)]):
        chunks = (*range(shared_chunks), *range(1000 * chat + 100, 1000 * chat + 180))
        requests.append(Request(number / per_second, 512 * len(chunks), 50, chunks))
    summary = simulate(Trace(requests), Scenario(pool=Pool(4)))
    assert summary.hit_rate >= 0.96 * pooled_lru_hit_rate(Trace(requests), 4 * 524_288, 512)


def test_agents_that_outgrow_the_caches_get_far_more_done_with_admission():
    trace = load_trace("coding")
    scenario = Scenario(pool=Pool(2), cache_tokens=2**20, crowd=Crowd(48, 600))
    held, unheld = (
        simulate(trace, scenario._replace(routing=RoutingSettings(admission=on)))
        for on in (True, False)
    )
    assert held.failed == 0
    assert held.turns_per_minute > 1.25 * unheld.turns_per_minute
    assert held.quick_turns_per_minute > 2 * unheld.quick_turns_per_minute


@pytest.mark.soak
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("workers", [8, 64])
@pytest.mark.parametrize("row", ["trace 3", "trace 4.5", "hot", "zipf", "groups", "none"])
def test_kv_matches_the_pooled_cache_and_the_best_other_policy(request, row, workers):
    source, _, speed = row.partition(" ")
    if source == "trace":
        source = str(request.getfixturevalue("outside_data") / "traces/conversation_trace.jsonl")
    trace = load_trace(source).sped_up(float(speed or 1) * workers / 8)
    scenario = Scenario(pool=Pool(workers))
    kv, *others = (simulate(trace, scenario._replace(policy=name)) for name in POLICIES)
    best = min((each for each in others if not each.failed), key=lambda each: each.ttft_mean_ms)
    assert kv.failed == 0
    assert kv.hit_rate >= 0.96 * pooled_lru_hit_rate(trace, workers * 524_288, 512)
    assert kv.ttft_mean_ms <= max(1.03 * best.ttft_mean_ms, best.ttft_mean_ms + 5)
    assert kv.ttft_p99_ms <= max(1.1 * best.ttft_p99_ms, best.ttft_p99_ms + 25)
    unstreamed = simulate(trace, scenario._replace(is_streaming=False))
    assert unstreamed.ttft_mean_ms <= 1.1 * kv.ttft_mean_ms
