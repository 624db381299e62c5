import asyncio
import time

import pytest

from kvroute_router.base.metrics import Metrics, Outcome
from kvroute_router.requests.acquire import acquire
from kvroute_router.routing.queue import Held
from kvroute_router.workers.fleet import Fleet
from support.pool import Pool, tokens


def saturated(**settings):
    pool = Pool(1, saturation_tokens=100, **settings)
    return pool, pool.lease(tokens(50_000, "blocker"))


def release_order(pool, blocker):
    """Finishes each request as it is released, and returns them in that order."""
    blocker.end(Outcome.OK, pool.now)
    for assignment in pool.released:
        assignment.lease.end(Outcome.OK, pool.now)
    return [assignment.lease.request for assignment in pool.released]


def test_priority_goes_first_and_then_the_shortest():
    pool, blocker = saturated()
    for length, priority in ((9000, 0), (3000, 0), (200_000, 1), (6000, 0), (200, -1)):
        assert isinstance(pool.submit(tokens(length, length), priority=priority), Held)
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
    assert (results[2].status, results[2].retry_after_seconds) == (429, 1)
    assert isinstance(pool.submit(tokens(3000, 9), body_bytes=1000, tenant="other"), Held)
    assert [refusal.status for refusal in pool.released] == [429]
    assert len(pool.core.queue) == 2


def test_a_request_is_held_only_so_long():
    pool, _ = saturated(queue_seconds=2)
    pool.submit(tokens(3000))
    pool.advance(1.9)
    assert not pool.released
    pool.advance(0.5)
    assert [refusal.code for refusal in pool.released] == ["queue_timeout"]


def test_a_held_request_is_chosen_for_again():
    pool, _ = saturated()
    pool.submit(tokens(3000))
    pool.add("new")
    pool.advance(0.1)
    assert [assignment.lease.worker.id for assignment in pool.released] == ["new"]


def test_an_empty_pool_holds_requests_until_a_worker_wakes_or_time_is_up():
    pool = Pool(0, wake_seconds=100)
    pool.submit(tokens(64))
    pool.advance(101)
    assert pool.released.pop().status == 503
    for seed in range(50):
        pool.submit(tokens(64, seed))
    pool.advance(90)
    pool.add("woken")
    pool.advance(0.2)
    assert [assignment.lease.worker.id for assignment in pool.released] == ["woken"] * 50


def test_requests_for_an_adapter_that_no_worker_has_do_not_hold_up_the_others():
    pool, blocker = saturated(fleet=Fleet(Metrics(), adapters=["sql"]), wake_seconds=100)
    for seed in range(100):
        pool.submit(tokens(64, seed), model="sql")
    pool.submit(tokens(3000))
    assert [request.model for request in release_order(pool, blocker)] == ["m"]


@pytest.mark.parametrize("is_released_too", [False, True])
async def test_a_client_that_leaves_the_queue_leaves_nothing_behind(is_released_too):
    pool, blocker = saturated()
    waiter = asyncio.create_task(acquire(pool.core, pool.request(tokens(3000))))
    await asyncio.sleep(0)
    waiter.cancel()
    if is_released_too:
        blocker.end(Outcome.OK, time.monotonic())
    with pytest.raises(asyncio.CancelledError):
        await waiter
    blocker.end(Outcome.OK, time.monotonic())
    assert (len(pool.core.queue), pool.ledger.open_leases) == (0, 0)
    assert pool.metric("requests_total", outcome="cancelled", phase="both") == 1
