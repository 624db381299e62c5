"""Blame over real sockets: what counts as a failure, trials, and the search for a response."""

import asyncio
import errno
import json
import os
import time

import pytest

from kvroute_common.engine_keys import EngineKeys
from kvroute_router.models import trials as trial_requests
from kvroute_router.models.patience import patience
from kvroute_router.models.probing import probe_workers
from kvroute_router.requests.traits import describe
from kvroute_router.routing.blame import trials
from kvroute_router.routing.request import RouteRequest
from support.pool import Pool
from support.proxied import CHAT, HELLO, STREAM, raw_post
from support.scripted import DONE, STREAM_HEAD, answer, chat_event, chunk, event
from support.waiting import until

RESPONSES = "/v1/responses"
ERROR = {"error": {"message": "no", "code": 500}}


def raw(data):
    async def script(call):
        call.write(data)
        call.die()

    return script


def replying(body, status=200):
    async def script(call):
        call.reply(body, status)

    return script


def streaming(*events):
    return raw(STREAM_HEAD + b"".join(map(chunk, (*events, b""))))


async def hangs(call):
    await call.hang()


def with_trials(proxy):
    proxy.callback(asyncio.create_task(probe_workers(proxy.core, EngineKeys())).cancel)


SICKNESSES = {
    **{f"status {n}": replying(ERROR, n) for n in (302, 400, 401, 404, 405, 422, 500, 501, 502)},
    "an empty 200": replying(b""),
    "an empty object": replying({}),
    "an error in a 200": replying(ERROR),
    "a web page": raw(b"HTTP/1.1 200 OK\r\ncontent-type: text/html\r\n\r\n<html></html>"),
    "only an end marker": streaming(DONE),
    "only a role": streaming(chat_event("", role="assistant"), DONE),
    "junk events": streaming(b"data: junk\n\n"),
    "an error event": streaming(event(ERROR), DONE),
    "an abort": streaming(chat_event("", "abort"), DONE),
    "a closed connection": raw(b""),
}


@pytest.mark.parametrize("sickness", SICKNESSES)
async def test_a_sick_worker_costs_no_request_and_is_ejected(proxy, sickness):
    await proxy.start(SICKNESSES[sickness], answer)
    with_trials(proxy)
    for body in (STREAM, HELLO):
        response = await proxy.post(body)
        assert (response.status, response.headers["x-kvroute-worker"]) == (200, "w1")
    await until(lambda: proxy.fleet.workers["w0"].state == "unhealthy", "the ejection")
    assert await proxy.outcomes() == {"ok": 2}


async def test_requests_leave_a_hung_worker_which_comes_back_when_it_generates(proxy, monkeypatch):
    monkeypatch.setattr(trials, "QUIET_SECONDS", 0.1)
    monkeypatch.setattr(trial_requests, "TIMEOUT_SECONDS", 1.0)
    await proxy.start(hangs, answer)
    with_trials(proxy)
    responses = await asyncio.gather(proxy.post(STREAM), proxy.post(HELLO))
    assert [response.headers["x-kvroute-worker"] for response in responses] == ["w1", "w1"]
    assert proxy.fleet.workers["w0"].state == "unhealthy"
    proxy.engines[0].script = answer
    await until(lambda: proxy.fleet.workers["w0"].state == "ready", "its return")


async def test_an_engine_that_says_it_has_died_counts_as_a_crash(proxy):
    dead = replying({"error": {"message": "EngineCore encountered an issue."}}, 500)
    await proxy.start(dead, dead, answer)
    assert (await proxy.post(STREAM)).status == 500
    repeat = await proxy.post({**STREAM, "stream": False})
    assert json.loads(repeat.data)["error"]["code"] == "request_keeps_failing"
    assert [len(engine.calls) for engine in proxy.engines] == [1, 1, 0]


@pytest.mark.parametrize("text", ["short", "long " * 1000])
def test_a_repeat_is_known_with_or_without_a_stream_and_only_within_a_tenant(text):
    def fingerprint(body, tenant=""):
        request = RouteRequest(arrived_at=0, tenant=tenant)
        describe(request, CHAT, body, json.dumps(body).encode())
        return request.fingerprint

    body = {"model": "m", "prompt": text}
    repeats = ({**body, "stream": True}, {"stream": False, **body})
    assert {fingerprint(repeat) for repeat in repeats} == {fingerprint(body)}
    assert fingerprint(body) not in (fingerprint(body, "a"), fingerprint({**body, "n": 2}))


async def test_the_output_limit_counts_towards_the_context_that_a_worker_needs(proxy):
    await proxy.start()
    await proxy.add(max_model_len=100)
    await proxy.add(max_model_len=1000)
    for limit, worker in ((10, "w0"), (100, "w1")):
        response = await proxy.post({**HELLO, "max_tokens": limit})
        assert response.headers["x-kvroute-worker"] == worker


async def test_the_routers_own_file_limit_is_no_fault_of_a_worker(proxy, monkeypatch):
    async def out_of_files(*arguments, **options):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    await proxy.start(answer, answer)
    reader, writer = await proxy.connect()
    monkeypatch.setattr(asyncio.get_running_loop(), "create_connection", out_of_files)
    writer.write(raw_post(HELLO, headers=b"") * 5 + raw_post(HELLO))
    data = await asyncio.wait_for(reader.read(), 30)
    assert data.count(b"HTTP/1.1 503") == data.count(b"too_many_connections") == 6
    assert proxy.metric("errors_total") == proxy.metric("errors_total", cause="router_limit") == 6


async def test_a_count_too_large_for_any_metric_leaks_no_lease(proxy):
    await proxy.start(
        replying({"choices": [{"text": "a"}], "usage": {"completion_tokens": 10**400}})
    )
    assert (await proxy.post(HELLO)).status == 200
    assert await proxy.outcomes() == {"ok": 1}


async def test_a_stranger_that_answers_404_to_health_checks_gets_no_prompts(proxy):
    await proxy.start(replying({}, 404))
    with_trials(proxy)
    del proxy.heartbeats["w0"]
    proxy.fleet.workers["w0"].is_silent = True
    await until(lambda: proxy.fleet.workers["w0"].is_down, "the worker to be down")
    assert (await proxy.post(HELLO)).status == 503


async def test_patience_lasts_longer_by_the_routers_own_lag_and_then_ends():
    fleet, began_at = Pool(0).fleet, time.monotonic()
    with pytest.raises(TimeoutError):
        async with patience(fleet, 0.01):
            fleet.on_lag(0.3, began_at)
            await asyncio.Event().wait()
    assert time.monotonic() - began_at >= 0.3


LACKS = replying({"error": {"message": "not found"}}, 404)
HOLDS = replying({"id": "resp_1", "object": "response"})


async def use_response(proxy, how):
    if how == "continue":
        body = {"model": "m", "input": "a", "previous_response_id": "resp_1"}
        return (await proxy.post(body, RESPONSES)).status
    async with proxy.http.get(f"{RESPONSES}/resp_1") as response:
        return response.status


@pytest.mark.parametrize("how", ["continue", "read"])
async def test_an_unknown_response_is_looked_for_on_every_worker_and_then_known(proxy, how):
    await proxy.start(*[LACKS] * 5, HOLDS, max_retries=0)
    proxy.report("w5", state="draining")
    await until(lambda: proxy.fleet.workers["w5"].state == "draining", "the drain")
    assert [await use_response(proxy, how) for _ in range(2)] == [200, 200]
    assert [len(engine.calls) for engine in proxy.engines] == [1] * 5 + [2]
    assert (await proxy.outcomes(), proxy.metric("errors_total")) == ({"ok": 2}, 0)


async def test_a_response_that_nobody_has_is_404_and_one_whose_holder_fails_is_not(proxy):
    await proxy.start(LACKS, LACKS, LACKS)
    assert await use_response(proxy, "read") == 404
    proxy.engines[1].script = replying(ERROR, 503)
    assert await use_response(proxy, "read") == 503
    proxy.engines[1].script = HOLDS
    assert await use_response(proxy, "read") == 200
    proxy.engines[1].script = replying(ERROR, 500)
    asked = len(proxy.engines[0].calls)
    assert await use_response(proxy, "continue") == 500
    assert len(proxy.engines[0].calls) == asked
