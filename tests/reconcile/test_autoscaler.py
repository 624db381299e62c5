"""The autoscaler in a loop with a small queueing model of a pool."""

import random
import subprocess
import sys
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvroute_common.status import PoolStatus, WorkerStatus
from kvroute_operator.scaling import autoscaler
from kvroute_operator.scaling.autoscaler import History, Observation, decide
from kvroute_operator.scaling.coldest import coldest_first
from kvroute_operator.spec import Autoscaling
from kvroute_router.base import recent
from kvroute_router.routing.health import traffic

SLOTS = 16
SERVICE_SECONDS = 4
RATE_PER_WORKER = SLOTS / SERVICE_SECONDS
STEP_SECONDS = 0.25


class Pool:
    """Workers run SLOTS requests each. `limit` is what shows that: KV, prefill time or nothing."""

    def __init__(self, policy, limit="kv", queue_at="engine", startup_seconds=120, replicas=1):
        self.policy, self.limit, self.queue_at = policy, limit, queue_at
        self.startup_seconds = startup_seconds
        self.ready_at = [0.0] * replicas
        self.rng = random.Random(1)
        self.now = self.busy_at = self.next_arrival = 0.0
        self.ends, self.waiting = [], 0
        self.dispatched = recent.RecentSum()
        self.history, self.sizes = History(), [replicas]
        self.reporting = True

    @property
    def ready(self):
        return sum(at <= self.now for at in self.ready_at)

    def run(self, seconds, workers_worth=0.0, clients=0):
        """Poisson arrivals, or clients that each wait for an answer. Returns each size taken."""
        self.sizes, self.next_arrival = self.sizes[-1:], self.now
        for _ in range(int(seconds / STEP_SECONDS)):
            self.now += STEP_SECONDS
            self.ends = [end for end in self.ends if end > self.now]
            arrivals = max(0, clients - len(self.ends) - self.waiting)
            while workers_worth and self.next_arrival < self.now:
                arrivals += 1
                self.next_arrival += self.rng.expovariate(workers_worth * RATE_PER_WORKER)
            self.serve(arrivals)
            if self.now % 2 == 0:
                self.scale()
        return self.sizes

    def serve(self, arrivals):
        started = max(0, min(self.waiting + arrivals, self.ready * SLOTS - len(self.ends)))
        self.waiting += arrivals - started
        self.dispatched.add(arrivals if self.queue_at == "engine" else started, self.now)
        for _ in range(started):
            seconds = SERVICE_SECONDS * self.rng.uniform(0.5, 1.5) - STEP_SECONDS / 2
            self.ends.append(self.now + seconds)
        if self.ends or self.waiting:
            self.busy_at = self.now

    def report(self):
        ready = self.ready
        queued = self.waiting if self.queue_at == "engine" and ready else 0

        def worker(i):
            running, waiting = (len(range(i, count, ready)) for count in (len(self.ends), queued))
            used = min(1, running / SLOTS)
            return WorkerStatus(
                worker=f"w{i}",
                url="",
                active_requests=running + waiting,
                waiting_requests=waiting,
                kv_usage=used if self.limit == "kv" else used / 20,
                prefill_busy=used if self.limit == "prefill" else used / 20,
            )

        return PoolStatus(
            router="r",
            workers=tuple(map(worker, range(ready))),
            queued_requests=self.waiting - queued,
            in_flight_requests=len(self.ends) + queued,
            idle_seconds=self.now - self.busy_at,
            requests_per_second=self.dispatched.per_second(self.now),
        )

    def scale(self):
        routers = [self.report()] if self.reporting else []
        seen = Observation(self.now, len(self.ready_at), routers, complete=self.reporting)
        replicas, reason, self.history = decide(self.policy, self.history, seen)
        if replicas != self.sizes[-1]:
            assert reason
            self.sizes.append(replicas)
        self.ready_at = (self.ready_at + [self.now + self.startup_seconds] * replicas)[:replicas]


def turns(sizes):
    directions = [after > before for before, after in pairwise(sizes)]
    return sum(one != other for one, other in pairwise(directions))


@pytest.mark.parametrize("startup_seconds", [20, 120, 600])
@pytest.mark.parametrize("queue_at", ["engine", "router"])
@pytest.mark.parametrize(("limit", "target"), [("kv", 0.8), ("prefill", 0.7)])
def test_a_step_in_load_settles_near_its_worth(limit, target, queue_at, startup_seconds):
    pool = Pool(Autoscaling(max_replicas=64), limit, queue_at, startup_seconds)
    assert pool.run(100, workers_worth=0.3) == [1]
    sizes = pool.run(5 * startup_seconds + 900, workers_worth=6 * target)
    # It is worth 6 on average, and Poisson arrivals exceed their average half the time.
    assert 6 <= sizes[-1] <= 8, sizes
    assert sizes == sorted(sizes)
    assert pool.waiting == 0
    later = pool.run(1800, workers_worth=6 * target)
    assert turns(later) == 0
    assert set(later) <= {6, 7, 8}


@pytest.mark.parametrize("limit", ["kv", "nothing"])
@pytest.mark.parametrize("queue_at", ["engine", "router"])
def test_clients_that_wait_get_room_and_keep_it(limit, queue_at):
    pool = Pool(Autoscaling(max_replicas=64), limit, queue_at)
    pool.run(60)
    sizes = pool.run(3000, clients=4 * SLOTS)
    assert sizes == sorted(sizes)
    assert 4 <= sizes[-1] <= 5, sizes
    assert pool.run(400)[-1] == 1


def test_a_batch_limit_that_no_target_shows_causes_no_flapping():
    pool = Pool(Autoscaling(max_replicas=64), "nothing")
    pool.run(1200, workers_worth=3.3)
    sizes = pool.run(2400, workers_worth=3.3)
    assert set(sizes) <= {4, 5}, sizes
    assert turns(sizes) == 0


@pytest.mark.parametrize("queue_at", ["engine", "router"])
def test_a_target_for_running_requests_is_met_exactly(queue_at):
    policy = Autoscaling(10, target_active_requests=8, scale_up_seconds=2, scale_down_seconds=10)
    pool = Pool(policy, "nothing", queue_at, startup_seconds=20)
    pool.run(10)
    sizes = pool.run(300, clients=32)
    assert sizes == sorted(sizes)
    assert sizes[-1] == 4


def test_the_size_holds_while_no_router_reports():
    pool = Pool(Autoscaling(max_replicas=8, min_replicas=0, idle_seconds=60), replicas=4)
    pool.run(100, workers_worth=2.5)
    pool.reporting = False
    assert len(pool.run(3600)) == 1


def test_an_idle_pool_sleeps_once_and_a_burst_wakes_it_once():
    policy = Autoscaling(8, min_replicas=0, idle_seconds=60, scale_down_seconds=120)
    pool = Pool(policy)
    assert pool.run(58) == [1]
    assert pool.run(600) == [1, 0]
    pool.serve(50)
    assert pool.run(150) == [0, 1]
    assert pool.waiting == 0


def test_a_pool_that_is_still_loading_does_not_sleep():
    pool = Pool(Autoscaling(8, min_replicas=0, idle_seconds=60))
    pool.ready_at = [600]
    assert pool.run(650) == [1]
    assert pool.run(20) == [1, 0]


def settle(policy, replicas, seconds, role="both", complete=True, router=None, **figures):
    """Holds every report constant, with no pod ever loading in time."""
    figures = {"kv_usage": 0.0, **figures}
    workers = tuple(
        WorkerStatus(worker=f"w{i}", url="", role=role, **figures) for i in range(replicas)
    )
    routers = [PoolStatus(router="r", workers=workers, requests_per_second=5, **router or {})]
    history = History()
    for now in range(0, seconds, 2):
        seen = Observation(now, replicas, routers, complete, role)
        replicas, _, history = decide(policy, history, seen)
    return replicas


def test_scaling_down_waits_out_its_whole_window():
    assert settle(Autoscaling(8), 4, seconds=298) == 4
    assert settle(Autoscaling(8), 4, seconds=304) == 1


def test_partial_figures_never_scale_down():
    assert settle(Autoscaling(8, min_replicas=0), 4, 1000, complete=False) == 4
    assert settle(Autoscaling(8), 4, 1000, kv_usage=None, active_requests=1) == 4


def test_a_missed_ttft_target_adds_one_step_if_workers_are_the_cause():
    policy, late = Autoscaling(20, target_ttft_ms=500), {"ttft_p90_ms": 900}
    assert settle(policy, 4, 600, router=late, prefill_busy=0.6) == 5
    assert settle(policy, 4, 200, router=late, prefill_busy=0.1) == 4


def test_each_pool_follows_its_own_figures():
    policy = Autoscaling(20)
    assert settle(policy, 4, 100, "decode", kv_usage=1.0) == 5
    assert settle(policy, 4, 100, "prefill", kv_usage=1.0) == 4
    assert settle(policy, 4, 100, "prefill", queued_prefill_tokens=100_000) == 5
    assert settle(policy, 4, 100, "decode", queued_prefill_tokens=100_000) == 4


counts = st.integers(0, 500)
workers = st.builds(
    WorkerStatus,
    worker=st.sampled_from("abcd"),
    url=st.just(""),
    role=st.sampled_from(["both", "prefill", "decode"]),
    state=st.sampled_from(["ready", "draining"]),
    active_requests=counts,
    waiting_requests=st.none() | counts,
    prefill_busy=st.floats(0, 1),
    kv_usage=st.none() | st.floats(0, 1),
)
reports = st.builds(
    PoolStatus,
    router=st.just("r"),
    workers=st.lists(workers, max_size=3).map(tuple),
    queued_requests=counts,
    idle_seconds=st.floats(0, 1000),
    requests_per_second=st.floats(0, 100),
)
moments = st.tuples(st.integers(0, 400), st.lists(reports, max_size=2), st.booleans())


@given(st.integers(0, 3), st.integers(3, 9), st.lists(moments, max_size=8))
def test_any_reports_keep_the_bounds_and_missing_ones_never_shrink(fewest, most, steps):
    policy = Autoscaling(most, fewest, idle_seconds=10, scale_down_seconds=10)
    history, replicas, now = History(), 3, 0
    for seconds, routers, complete in steps:
        now += seconds
        decision = decide(policy, history, Observation(now, replicas, routers, complete))
        assert fewest <= decision.replicas <= most
        assert bool(decision.reason) == (decision.replicas != replicas)
        assert (complete and routers) or decision.replicas >= replicas
        replicas, _, history = decision


def test_its_windows_are_the_routers():
    assert autoscaler.RATE_HALF_LIFE_SECONDS == recent.HALF_LIFE_SECONDS
    assert autoscaler.TTFT_WINDOW_SECONDS == traffic.TTFT_WINDOW_SECONDS


def test_the_coldest_worker_is_judged_over_all_routers():
    def router(**hits):
        workers = tuple(
            WorkerStatus(worker=name, url="", unique_hit_tokens=tokens, active_requests=name == "d")
            for name, tokens in hits.items()
        )
        return PoolStatus(router="r", workers=workers)

    routers = [router(a=0, b=300, c=100, d=0), router(a=900, b=300, c=0, d=0)]
    assert coldest_first(routers) == ["c", "d", "b", "a"]


def test_the_simulator_can_import_it_without_kubernetes():
    check = (
        "import sys, kvroute_operator.scaling.autoscaler, kvroute_operator.scaling.coldest;"
        "assert not {'kopf', 'kubernetes'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize(
    ("caches_needed", "return_chance", "start", "settled"),
    [(3.9, 0.95, 4, 5), (7.0, 0.95, 4, 8), (3.0, 0.95, 8, 4), (7.0, 0.3, 4, 1)],
    ids=["before it thrashes", "outgrown", "paused but needed", "strangers"],
)
def test_idle_workers_are_sized_by_the_working_set(caches_needed, return_chance, start, settled):
    policy, history, sizes = Autoscaling(max_replicas=20), History(), [start]
    for now in range(0, 900, 2):
        workers = tuple(WorkerStatus(worker=f"w{n}", url="", kv_usage=0) for n in range(sizes[-1]))
        known = {"workers": workers, "return_chance": return_chance}
        routers = [
            PoolStatus(router="old", working_set=caches_needed / len(workers), **known),
            PoolStatus(router="just started", working_set=0.0, **known),
        ]
        replicas, _, history = decide(policy, history, Observation(now, sizes[-1], routers))
        sizes.append(replicas)
    assert list(dict.fromkeys(sizes)) == [start, settled]
    assert sizes[-1] == settled
