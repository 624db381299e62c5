"""The simulator's own arithmetic, on traces small enough to work out by hand."""

import pytest

from kvroute_bench.sim import Pool, Scenario, simulate
from kvroute_bench.sim.blocks import pooled_lru_hit_rate
from kvroute_bench.sim.cluster import Cluster
from kvroute_bench.sim.run import play
from kvroute_bench.sim.scenario import Elasticity
from kvroute_bench.traces import Request, Trace, load_trace
from kvroute_operator.spec import Autoscaling
from kvroute_router.routing.settings import RoutingSettings


def test_a_lone_request_takes_what_the_timing_model_says():
    summary = simulate(Trace([Request(0, 2048, 11, (0, 1, 2, 3))]), Scenario(pool=Pool(2)))
    two_hops_ms, prefill_ms = 1, 6 + 0.022 * 2048 + 0.95e-6 * 2048**2 / 2
    assert summary.ttft_mean_ms == pytest.approx(two_hops_ms + prefill_ms, abs=0.01)
    assert summary.itl_mean_ms == pytest.approx(6 + 4.3e-5 * 2053, abs=0.01)
    assert (summary.hit_rate, summary.imbalance) == (0, 2)


@pytest.mark.parametrize(
    ("block_size", "hit_tokens"), [(1, 1024), (16, 1024), (100, 1000), (768, 768), (2048, 0)]
)
def test_a_shared_prefix_hits_in_whole_blocks_of_any_size(block_size, hit_tokens):
    trace = Trace([Request(0, 1500, 5, (0, 1, 2)), Request(5, 1500, 5, (0, 1, 3))])
    summary = simulate(trace, Scenario(block_size=block_size))
    assert summary.hit_rate == round(hit_tokens / 3000, 4)
    assert pooled_lru_hit_rate(trace, 2**20, block_size) == hit_tokens / 3000


def test_the_pooled_cache_evicts_the_least_recently_used():
    trace = Trace([Request(0, 513, 1, (chunk, 9)) for chunk in (0, 1, 0, 2, 0, 1)])
    assert pooled_lru_hit_rate(trace, 1024, 512) == 2 * 512 / (6 * 513)


def test_a_month_of_silence_is_skipped_and_forgets_nothing():
    trace = Trace([Request(day * 86_400, 1100, 5, (0, 1, 2)) for day in (0, 30)])
    assert simulate(trace, Scenario()).hit_rate == round(1024 / 2200, 4)


def test_the_seed_decides_the_result():
    trace = load_trace("chat", limit=60)
    first, again, other = (simulate(trace, Scenario(seed=seed, routers=2)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    "options",
    [{}, {"is_streaming": False}, {"routers": 3}, {"pool": Pool(2, prefill_workers=2)}],
    ids=lambda options: "".join(options),
)
def test_after_a_crowded_run_every_index_is_exact_and_nothing_is_left_in_flight(options):
    trace = load_trace("chat", limit=200).sped_up(3)
    cluster = Cluster(Scenario(**{"pool": Pool(3), "cache_tokens": 65_536, **options}))
    summary = play(trace, cluster)
    end = cluster.clock.now + 3
    cluster.clock.run(lambda: cluster.clock.now > end)
    assert (summary.requests, summary.failed) == (200, 0)
    for core in cluster.routers:
        assert (core.in_flight.open_leases, bool(core.in_flight.pending)) == (0, False)
        for target in core.fleet.targets():
            assert (target.routing, target.load.used_blocks) == ("exact", 0)
        # A heartbeat's digest that differed from the index would have caused another.
        resyncs = core.metrics.resyncs.collect()[0].samples
        assert {sample.labels["reason"] for sample in resyncs} == {"new"}


def test_a_request_that_cannot_fit_fails_alone():
    trace = Trace([Request(0, 2048, 1, (0, 1, 2, 3)), Request(1, 512, 1, (4,))])
    summary = simulate(trace, Scenario(cache_tokens=1024))
    assert summary.errors == {"The request is too long for a worker's cache.": 1}
    assert summary.requests == 2


def test_a_prefill_pool_keeps_long_prompts_from_stalling_streams():
    trace = load_trace("long", limit=80)
    combined, split = (simulate(trace, Scenario(pool=pool)) for pool in (Pool(8), Pool(4, 4)))
    assert split.itl_p99_ms < combined.itl_p99_ms / 5
    assert split.ttft_mean_ms > combined.ttft_mean_ms


def test_autoscaling_adds_workers_after_their_start_up_and_then_removes_them():
    rush = load_trace("long", limit=150, rate=2).requests
    trace = Trace([*rush, rush[0]._replace(arrival_s=300)])
    autoscaling = Autoscaling(max_replicas=4, scale_down_seconds=20)

    def run(startup_s):
        return simulate(
            trace, Scenario(pool=Pool(1), elasticity=Elasticity(autoscaling, startup_s))
        )

    quick, slow = run(5), run(30)
    assert len(quick.requests_by_worker) > 1
    assert quick.ttft_mean_ms < slow.ttft_mean_ms
    assert 1.1 < quick.gpu_hours * 3600 / 300 < 2.5


def test_a_sleeping_pool_wakes_for_a_request():
    trace = Trace([Request(0, 512, 1, (0,)), Request(100, 512, 1, (0,))])
    elasticity = Elasticity(Autoscaling(max_replicas=1, min_replicas=0, idle_seconds=10), 20)
    scenario = Scenario(
        pool=Pool(1), elasticity=elasticity, routing=RoutingSettings(wake_seconds=60)
    )
    summary = simulate(trace, scenario)
    assert (summary.failed, summary.ttft_p99_ms) == (0, pytest.approx(21_000, abs=1500))
    assert summary.gpu_hours * 3600 < 45
