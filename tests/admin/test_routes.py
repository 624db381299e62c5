import pytest

from support.pool import chat
from support.waiting import until


async def cached_on(pool, body, path="/route"):
    candidates = (await pool.admin(path, body))["candidates"]
    return {
        (c["worker"], c["dp_rank"]): c["cached_tokens"] for c in candidates if c["cached_tokens"]
    }


async def test_route_finds_the_rank_that_ran_a_prompt_and_explains_each_cost(start_pool):
    pool = await start_pool(engine={"dp_size": 2})
    token_ids = list(range(300, 620))
    worker = await pool.send({"prompt": token_ids}, "/v1/completions")
    body = {"model": "m", "token_ids": token_ids + [7] * 320}
    ((holder, cached),) = (await until(lambda: cached_on(pool, body), "events")).items()
    route = await pool.admin("/route", body)
    assert (route["worker"], route["dp_rank"]) == holder
    assert (holder[0], cached, route["prefix_hit_rate"]) == (worker, 320, 0.5)
    assert (route["url"], route["prompt_tokens"]) == (pool.engines[worker].url, 640)
    assert len(route["candidates"]) == 6
    for candidate in route["candidates"]:
        assert candidate["cost"] == pytest.approx(sum(candidate["terms"].values()))
    ranks = (await pool.admin("/workers"))["workers"]
    assert [(r["worker"], r["dp_rank"]) for r in ranks if r["cached_blocks"]] == [holder]
    assert all(r["synced"] and r["complete"] and not r["active_requests"] for r in ranks)


async def test_tools_template_arguments_adapters_and_salts_each_find_their_own_worker(start_pool):
    names = [f"w{number}" for number in range(6)]
    pool = await start_pool(names, engine={"adapters": ("sql",)}, policy="round-robin")
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    variants = [
        {},
        {"tools": tools},
        {"chat_template_kwargs": {"persona": "pirate"}},
        {"model": "sql"},
        {"cache_salt": "a"},
    ]
    homes = [await pool.send(chat(200, **variant)) for variant in variants]
    for variant, home in zip(variants, homes, strict=True):

        async def holders(variant=variant):
            found = await cached_on(pool, chat(200, **variant))
            return [worker for (worker, _), tokens in found.items() if tokens > 150]

        assert await until(holders, f"events of {variant}") == [home]
    assert await cached_on(pool, chat(200, cache_salt="new")) == {}


async def test_conversations_return_to_their_workers_and_predictions_agree(start_pool):
    pool = await start_pool()
    for conversation in range(20):
        body, workers = chat(150, conversation), set()
        for turn in range(5):
            workers.add(await pool.send(body))
            body["messages"] += [
                {"role": "assistant", "content": "Go on."},
                *chat(30, f"{conversation}.{turn}")["messages"],
            ]
        assert len(workers) == 1
    agreement = pool.router.table.own.core.self_check.agreement()
    assert agreement["prompt_length"] == 1
    assert agreement["cached_tokens"] >= 0.9


async def test_route_takes_other_routes_bodies_and_refuses_bad_ones(start_pool):
    pool = await start_pool()
    body = chat(100, max_tokens=4)
    worker = await pool.send(body, "/v1/messages")
    holders = await until(lambda: cached_on(pool, body, "/route?path=/v1/messages"), "events")
    assert list(holders) == [(worker, 0)]
    for bad, status in (
        ([], 400),
        ({}, 400),
        ({"token_ids": [-1]}, 400),
        ({"token_ids": "hello"}, 400),
        ({"token_ids": ["hello"]}, 400),
        (chat(5, model="x"), 404),
    ):
        async with pool.http.post(f"{pool.router.admin_url}/route", json=bad) as reply:
            assert reply.status == status, bad
            assert set((await reply.json())["error"]) == {"message", "type", "code"}


async def test_route_reads_a_prompt_however_it_is_given(start_pool):
    pool = await start_pool(["w0"])
    for path, body in (
        ("/route", {"prompt": [5, 6, 7], "token_ids": None, "messages": None}),
        ("/route", {"token_ids": [5, 6, 7], "prompt": None}),
        ("/route?path=/v1/completions", {"token_ids": [5, 6, 7]}),
    ):
        assert (await pool.admin(path, body))["prompt_tokens"] == 3


async def test_a_gateway_reserves_reports_and_frees(start_pool):
    pool = await start_pool(["w0"])

    async def load():
        (rank,) = (await pool.admin("/workers"))["workers"]
        return rank["active_requests"], rank["queued_prefill_tokens"]

    made = await pool.admin("/reservations", chat(100, stream=True))
    path = f"/reservations/{made['reservation']}"
    assert await load() == (1, made["prompt_tokens"])
    await pool.admin(f"{path}/first-token", method="POST")
    assert await load() == (1, 0)
    assert await pool.admin(path, method="DELETE") == {"ok": True}
    assert await load() == (0, 0)
    assert (await pool.admin(path, method="DELETE"))["error"]["code"] == "reservation_not_found"


async def test_an_abandoned_reservation_expires(start_pool):
    pool = await start_pool(["w0"], reservation_seconds=0.1)
    assert "reservation" in await pool.admin("/reservations", chat(100))
    await until(lambda: pool.router.table.own.core.in_flight.open_leases == 0, "the expiry")


async def test_a_worker_that_fails_a_gateways_requests_is_ejected(start_pool):
    pool = await start_pool(["w0", "w1"], policy="round-robin")
    for seed in range(8):
        made = await pool.admin("/reservations", chat(20, seed))
        outcome = "failed" if made["worker"] == "w0" else "ok"
        await pool.admin(f"/reservations/{made['reservation']}?outcome={outcome}", method="DELETE")
    states = {each["worker"]: each["state"] for each in (await pool.admin("/workers"))["workers"]}
    assert states == {"w0": "unhealthy", "w1": "ready"}
