import pytest

from kvroute_router.base.metrics import Outcome
from support.pool import Pool, tokens


def saturated(**settings):
    pool = Pool(1, saturation_tokens=100, **settings)
    return pool, pool.submit(tokens(50_000, "blocker"))


def release_order(pool, blocker):
    """Finishes each request as it is released, and returns them in that order."""
    blocker.end(Outcome.OK, pool.now)
    for routed in pool.released:
        routed.end(Outcome.OK, pool.now)
    return [routed.request for routed in pool.released]


def test_priority_goes_first_and_then_the_shortest():
    pool, blocker = saturated()
    for length, priority in ((9000, 0), (3000, 0), (200_000, 1), (6000, 0), (200, -1)):
        assert pool.submit(tokens(length, length), priority=priority).entry
    order = [request.prompt_tokens for request in release_order(pool, blocker)]
    assert order == [200_000, 3000, 6000, 9000, 200]


def test_waiting_makes_up_for_length_and_for_priority():
    pool, blocker = saturated()
    pool.submit(tokens(30_000, 1))
    pool.advance(25)
    pool.submit(tokens(200, 2), priority=1)
    assert [request.prompt_tokens for request in release_order(pool, blocker)] == [30_000, 200]


def test_a_flooding_tenant_does_not_hold_up_another():
    pool, blocker = saturated()
    for seed in range(20):
        pool.submit(tokens(3000, seed), tenant="flood")
    for seed in range(20, 23):
        pool.submit(tokens(3001, seed), tenant="quiet")
    assert [request.tenant for request in release_order(pool, blocker)][:6].count("quiet") == 3


@pytest.mark.parametrize("bound", [{"queue_requests": 2}, {"queue_bytes": 2500}])
def test_a_full_queue_refuses_but_makes_room_for_another_tenant(bound):
    pool, _ = saturated(**bound)
    results = [pool.submit(tokens(3000, seed), body_bytes=1000) for seed in range(3)]
    assert (results[2].refusal.status, results[2].refusal.retry_after_seconds) == (429, 1)
    assert pool.submit(tokens(3000, 9), body_bytes=1000, tenant="other").entry
    assert [routed.refusal.status for routed in pool.released] == [429]
    assert len(pool.core.queue) == 2


def test_a_request_is_held_only_so_long():
    pool, _ = saturated(queue_seconds=2)
    pool.submit(tokens(3000))
    pool.advance(1.9)
    assert not pool.released
    pool.advance(0.5)
    assert [routed.refusal.code for routed in pool.released] == ["queue_timeout"]


def test_a_held_request_is_chosen_for_again():
    pool, _ = saturated()
    pool.submit(tokens(3000))
    pool.add("new")
    pool.advance(0.1)
    assert [routed.lease.worker.id for routed in pool.released] == ["new"]


def test_an_empty_pool_holds_requests_until_a_worker_wakes_or_time_is_up():
    pool = Pool(0, wake_seconds=100)
    pool.submit(tokens(64))
    pool.advance(101)
    assert pool.released.pop().refusal.status == 503
    for seed in range(50):
        pool.submit(tokens(64, seed))
    pool.advance(90)
    pool.add("woken")
    pool.advance(0.2)
    assert [routed.lease.worker.id for routed in pool.released] == ["woken"] * 50


def test_requests_for_an_adapter_that_no_worker_has_do_not_hold_up_the_others():
    pool, blocker = saturated()
    pool.add("loading", state="unhealthy", pending_adapters=("sql",))
    for seed in range(100):
        pool.submit(tokens(64, seed), model="sql")
    pool.submit(tokens(3000))
    assert [request.model for request in release_order(pool, blocker)] == ["m"]


def test_a_tenant_that_keeps_one_request_waiting_gets_no_more_than_its_share():
    pool, running = saturated()
    for seed in range(40):
        pool.submit(tokens(3000, seed), tenant="a")
    served = []
    for seed in range(100, 130):
        if not served or served[-1] == "b":
            pool.submit(tokens(3000, seed), tenant="b")
        running.end(Outcome.OK, pool.now)
        (running,) = pool.released
        pool.released.clear()
        served.append(running.request.tenant)
        pool.now += 0.1
    assert served.count("a") == served.count("b") == 15


@pytest.mark.parametrize(("size", "refused"), [(500, ["new"]), (200, ["low"]), (100, [])])
def test_nobody_is_evicted_for_a_request_that_would_still_not_fit(size, refused):
    pool, _ = saturated(queue_bytes=1000)
    requests = [
        pool.submit(tokens(3000, priority), tenant=name, body_bytes=length, priority=priority)
        for name, length, priority in (("low", 100, 0), ("high", 800, 5), ("new", size, 1))
    ]
    assert [each.request.tenant for each in requests if each.refusal] == refused


def test_a_lookup_waits_neither_for_a_busy_worker_nor_for_one_to_wake():
    lookup = {"previous_response_id": "resp_1", "is_lookup": True, "by_load": True}
    assert saturated()[0].submit([], **lookup).lease
    assert Pool(0, wake_seconds=100).submit([], **lookup).refusal.status == 503


@pytest.mark.parametrize("held", [40, 400])
def test_a_pass_over_the_queue_ends_once_every_worker_is_found_blocked(held, monkeypatch):
    pool = Pool(2, saturation_tokens=100)
    assert not any(pool.submit(tokens(50_000, f"blocker {n}")).entry for n in range(2))
    assert all(pool.submit(tokens(200, seed)).entry for seed in range(held))
    looked_at, in_order = [], pool.core.queue.in_order
    monkeypatch.setattr(
        pool.core.queue, "in_order", lambda now: (looked_at.append(e) or e for e in in_order(now))
    )
    pool.core.waiting.release(pool.now)
    assert 0 < len(looked_at) < 20


def test_those_who_wait_for_a_blocked_worker_hold_up_nobody_behind_them():
    pool, prefixes = Pool(2, saturation_tokens=100), [tokens(60_000, n) for n in range(2)]
    blockers = []
    for number, prefix in enumerate(prefixes):
        pool[f"w{number}"].store(prefix)
        blockers.append(pool.submit(prefix + tokens(5000, "blocker")))
    assert all(pool.submit(prefixes[0] + tokens(200, seed)).entry for seed in range(20))
    last = pool.submit(prefixes[1] + tokens(1000, "last"))
    blockers[1].end(Outcome.OK, pool.now)
    assert pool.released == [last]
