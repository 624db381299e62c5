from kvroute_common import wire
from kvroute_router.base.metrics import Outcome
from kvroute_router.models.readiness import Readiness
from kvroute_router.routing.health.diagnosis import diagnose
from kvroute_router.workers.dns_members import DnsMembers
from kvroute_router.workers.model_filter import MAX_STRANGERS, ModelFilter
from support.pool import Pool, Sidecar, tokens

PROMPT = tokens(160)


def probe(pool, name, state, times=1):
    for _ in range(times):
        pool.fleet.on_probe(pool.fleet.workers[name], state, pool.now)


def listed_pool(*hosts):
    pool = Pool(0, core={"models": ["m"], "members": DnsMembers("vllm")})
    pool.fleet.listing.update(hosts, 8000)
    pool.fleet.on_listing_changed(pool.now)
    return pool


def test_a_listed_pod_has_a_moment_before_its_sidecar_is_missed():
    pool = listed_pool("10.0.0.1")
    probe(pool, "10.0.0.1:8000", "ready")
    assert diagnose(pool.core, "unknown", True, pool.now + 2).ok
    assert diagnose(pool.core, "unknown", True, pool.now + 4).reason == "SidecarSilent"


def test_a_dead_sidecar_leaves_its_engine_in_service_and_history_fills_in():
    pool = Pool(1)
    pool["w0"].store(PROMPT[:32])
    pool["w0"].muted = True
    pool.advance(60)
    assert pool.run(PROMPT) == "w0"
    pool.advance(5)
    assert pool.candidates(PROMPT) == {"w0": 32}
    assert pool.candidates(PROMPT, "reusable_tokens") == {"w0": 160}
    assert pool.described("w0")["routing"] == "approximate"

    pool["w0"].muted = False
    pool.advance(2)
    assert pool.candidates(PROMPT, "reusable_tokens") == {"w0": 32}
    assert pool.described("w0")["routing"] == "exact"


def test_a_lagging_router_counts_only_its_own_running_time_as_a_sidecars_silence():
    pool = Pool(1)
    pool["w0"].muted = True
    silences = []
    for _ in range(4):
        pool.now += 5
        pool.fleet.on_lag(4.2, pool.now)
        pool.core.tick(pool.now)
        silences.append(pool.fleet.workers["w0"].is_silent)
    assert silences == [False, False, False, True]


def test_history_is_bounded_by_the_engines_cache():
    pool = Pool(0)
    pool.add("w0", has_events=False)
    for seed in range(200):
        pool.run(tokens(1600, seed))
    pool.advance(2)
    while pool.fleet.sweep():
        pass
    assert 4096 <= len(pool.fleet.guesses) <= 2 * 4096 + 200
    assert pool.candidates(tokens(1600, 199), "reusable_tokens") == {"w0": 1600}
    assert pool.candidates(tokens(1600, 0), "reusable_tokens") == {"w0": 0}


def test_a_worker_that_answers_nothing_is_forgotten_with_its_blocks():
    pool = Pool(2)
    pool["w0"].store(PROMPT)
    pool["w0"].muted = True
    pool.advance(4)
    probe(pool, "w0", "unhealthy", times=2)
    assert list(pool.candidates(PROMPT)) == ["w1"]
    pool.advance(21)
    while pool.fleet.sweep():
        pass
    assert list(pool.fleet.workers) == ["w1"]
    assert len(pool.fleet.index) == 0


def test_a_lease_that_outlives_its_worker_does_not_touch_the_next_one():
    pool = Pool(1)
    routed = pool.submit(PROMPT)
    pool.sidecars.pop("w0").send(wire.Goodbye("w0"))
    pool.advance(1)
    pool.add("next")
    routed.end(Outcome.OK, pool.now)
    assert pool.described("next")["active_requests"] == 0
    assert pool.core.in_flight.open_leases == 0


def test_a_sidecar_that_is_back_at_once_under_a_new_name_leaves_no_second_worker():
    pool = Pool(1)
    del pool.sidecars["w0"]
    pool.add("renamed", url="http://w0:8000")
    pool.advance(4)
    assert list(pool.fleet.workers) == ["renamed"]


def test_two_live_sidecars_of_one_address_both_outlast_a_lost_bus():
    pool = Pool(1)
    pool.add("twin", url="http://w0:8000")
    pool.advance(2)
    pool["w0"].muted = pool["twin"].muted = True
    pool.advance(4)
    assert list(pool.fleet.workers) == ["w0", "twin"]


def test_a_worker_found_by_dns_merges_with_its_sidecar():
    pool = listed_pool("10.0.0.1")
    assert pool.submit(PROMPT).refusal.status == 503
    probe(pool, "10.0.0.1:8000", "ready")
    routed = pool.submit(PROMPT)
    pool.add("pod-a", url="http://10.0.0.1:8000")
    pool.fleet.on_listing_changed(pool.now)
    assert list(pool.fleet.workers) == ["pod-a"]
    assert pool.described("pod-a")["active_requests"] == 1
    assert routed.lease.worker.id == "pod-a"


def test_an_address_that_dns_does_not_list_gets_no_prompts():
    pool = listed_pool("10.0.0.1")
    pool.add("pod-a", url="http://10.0.0.1:8000")
    pool.add("stranger", url="http://10.9.9.9:8000")
    pool.add("pod-a", url="http://10.0.0.1@10.9.9.9:8000")
    assert {worker.url for worker in pool.fleet.workers.values()} == {"http://10.0.0.1:8000"}
    assert pool.metric("dropped_messages_total", reason="unlisted") == 2


def test_a_worker_that_stays_unlisted_is_logged_once_and_named_as_the_cause(caplog):
    def reason_after(seconds):
        for _ in range(seconds):
            pool.now += 1
            pool.add("late", url="http://10.0.0.2:8000")
        return diagnose(pool.core, "unknown", True, pool.now).reason

    pool = listed_pool()
    assert [reason_after(5), reason_after(10)] == ["Exact", "WorkerUnlisted"]
    assert caplog.text.count("DNS does not list 'late'") == 1
    pool.fleet.listing.update(["10.0.0.2"], 8000)
    assert reason_after(1) == "Exact"


def test_dns_does_not_bring_back_a_drained_worker():
    pool = listed_pool("10.0.0.1")
    pool.add("pod-a", url="http://10.0.0.1:8000").send(wire.Goodbye("pod-a"))
    pool.fleet.on_listing_changed(pool.now + 5)
    assert not pool.fleet.workers


def test_readiness_waits_for_workers_then_for_snapshots_and_then_stays(caplog):
    caplog.set_level("INFO")
    pool = Pool(1)
    readiness = Readiness(pool.fleet, min_workers=2)
    readiness.on_roll_call(0)
    readiness.update(False, 50)
    assert not readiness.is_ready
    assert "it has 1 and needs 2" in caplog.text

    Sidecar(pool, "never-answers").beat()
    readiness.update(False, 60)
    readiness.update(False, 69.9)
    assert not readiness.is_ready
    readiness.update(False, 70)
    pool["w0"].send(wire.Goodbye("w0"))
    readiness.update(False, 71)
    assert readiness.is_ready


def test_a_silent_worker_that_dns_has_dropped_leaves_though_its_address_answers():
    pool = listed_pool("10.0.0.1")
    pool.add("pod-a", url="http://10.0.0.1:8000").muted = True
    pool.advance(20)
    assert list(pool.fleet.workers) == ["pod-a"]
    pool.fleet.listing.update(["10.0.0.2"], 8000)
    for _ in range(5):
        pool.advance(1)
        if "pod-a" in pool.fleet.workers:
            probe(pool, "pod-a", "ready")
    assert "pod-a" not in pool.fleet.workers


def test_a_new_model_is_noticed_after_any_number_of_workers_have_come_and_gone():
    only_own = ModelFilter(["own"])
    for number, model in enumerate([*["old"] * MAX_STRANGERS, "new"]):
        heartbeat = wire.Heartbeat(f"w{number}", "http://w", "vllm", (), models=(model,))
        assert not only_own.takes(heartbeat)
    assert len(only_own.strangers) == MAX_STRANGERS
    assert "new" in only_own.strangers.values()
