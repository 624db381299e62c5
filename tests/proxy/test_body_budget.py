"""Who gives way when request bodies fill their memory."""

import asyncio
import json
from unittest.mock import Mock

import pytest

from kvroute_router.base.body_budget import STALLED_SECONDS, BodyBudget, HeldBody
from kvroute_router.base.errors import ApiError
from kvroute_router.routing.settings import RoutingSettings
from support.proxied import HELLO, STREAM, raw_post
from support.scripted import answer
from support.waiting import until


def hold(budget, size, priority=0, owner="", now=0.0):
    held = HeldBody(budget)
    held.priority, held.owner = priority, owner
    held.take(size, size, now)
    return held


def test_spares_go_first_and_the_least_urgent_of_them():
    budget = BodyBudget(100, 100)
    urgent, old, new, unsent = (hold(budget, 10, priority) for priority in (5, 0, 0, -1))
    for held in (urgent, old, new, unsent):
        held.lend(
            Mock(is_closing=lambda: False, get_write_buffer_size=lambda held=held: held is unsent)
        )
    waiting = hold(budget, 60, priority=-9)
    hold(budget, 10, priority=-9)
    assert [bool(h.lost) for h in (urgent, old, new, unsent, waiting)] == [0, 1, 0, 0, 0]


def test_nobody_gives_way_to_a_body_that_would_not_fit_anyway():
    budget = BodyBudget(100, 100)
    low, _ = hold(budget, 10, priority=-1), hold(budget, 90)
    with pytest.raises(ApiError, match="too many request bodies"):
        hold(budget, 20)
    assert (low.lost, budget.free_bytes) == (None, 0)


def test_one_tenant_cannot_keep_the_others_out():
    budget = BodyBudget(100, 100)
    hogs = [hold(budget, 10, owner="hog") for _ in range(10)]
    for _ in range(5):
        hold(budget, 10, owner="other")
    for owner in ("hog", "other"):
        with pytest.raises(ApiError):
            hold(budget, 10, owner=owner)
    assert [bool(held.lost) for held in hogs] == [False] * 5 + [True] * 5


def test_an_unfinished_upload_gives_way_to_a_smaller_body_and_once_stalled_to_any():
    budget = BodyBudget(100, 100)
    uploads = [hold(budget, 50), hold(budget, 50, priority=9)]
    for upload in uploads:
        upload.arriving_at = 0.0
    with pytest.raises(ApiError):
        hold(budget, 50)
    hold(budget, 1)
    assert [bool(upload.lost) for upload in uploads] == [True, False]
    hold(budget, 99, priority=-9, now=2 * STALLED_SECONDS)
    assert uploads[1].lost.code == "router_busy"


async def waits(call):
    pass


def padded(body, size=1000):
    return json.dumps(body).encode().ljust(size)


@pytest.mark.parametrize("body", [HELLO, STREAM], ids=["whole", "streamed"])
async def test_running_requests_leave_room_and_the_latest_can_still_be_retried(proxy, body):
    await proxy.start(waits, answer, max_body_bytes=1000, max_buffered_bytes=2500)
    posts, calls = [], proxy.engines[0].calls
    for number in range(1, 9):
        posts.append(asyncio.create_task(proxy.post(padded(body))))
        await until(lambda number=number: len(calls) == number, "the request to run")
    for call in calls[1:-1]:
        await answer(call)
    calls[0].die()
    calls[-1].die()
    assert [reply.status for reply in await asyncio.gather(*posts)] == [502, *[200] * 7]
    assert [call.body for call in proxy.engines[1].calls] == [padded(body)]
    await proxy.outcomes()
    assert (proxy.server.budget.free_bytes, proxy.server.budget.spare_bytes) == (2500, 0)


async def test_an_urgent_request_displaces_one_that_waits(proxy):
    routing = RoutingSettings(wake_seconds=60, queue_bytes=3000)
    await proxy.start(routing=routing, max_body_bytes=1000, max_buffered_bytes=3000)
    posts = []
    for number in range(1, 4):
        posts.append(asyncio.create_task(proxy.post(padded(HELLO))))
        await until(lambda number=number: len(proxy.core.queue) == number, "it to be held")
    assert (await proxy.post(padded(HELLO))).status == 503
    urgent = asyncio.create_task(proxy.post(padded(HELLO), headers={"x-kvroute-priority": "1"}))
    assert json.loads((await posts.pop()).data)["error"]["code"] == "queue_full"
    await proxy.add(answer)
    assert [reply.status for reply in await asyncio.gather(urgent, *posts)] == [200] * 3
    assert proxy.metric("refusals_total", code="queue_full") == 1


async def test_stalled_uploads_keep_nobody_out(proxy):
    await proxy.start(answer, max_body_bytes=1001, max_buffered_bytes=2002)
    stalled = [await proxy.connect() for _ in "ab"]
    for _, writer in stalled:
        writer.write(raw_post(padded(HELLO, 1001))[:-1])
    await until(lambda: proxy.server.budget.free_bytes == 2, "the budget to fill")
    assert (await proxy.post(HELLO)).status == 200
    assert b"router_busy" in await stalled[1][0].read()
