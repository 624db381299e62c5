"""Tokens by tenant and model, and the limits of a key."""

import asyncio
import json

import pytest

from kvroute_router.requests import usage
from support.proxied import HELLO, STREAM
from support.scripted import DONE, answer, chat_event, event
from support.waiting import until

USAGE = {
    "prompt_tokens": 50,
    "completion_tokens": 7,
    "total_tokens": 57,
    "prompt_tokens_details": {"cached_tokens": 16},
}
TEXT = [chat_event('say "total_tokens"'), chat_event("!", "stop")]
USAGE_EVENT = event({"id": "chat-1", "choices": [], "usage": USAGE})


async def counts(call):
    if not call.json.get("stream"):
        return call.reply({"id": "chat-1", "choices": [], "usage": USAGE})
    call.begin()
    asked = (call.json.get("stream_options") or {}).get("include_usage")
    for piece in (*TEXT, *[USAGE_EVENT] * bool(asked), DONE):
        call.send(piece)
        await asyncio.sleep(0.002)
    return call.end()


@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize(
    "options", ["absent", None, {"include_usage": False}, {"include_usage": True}]
)
async def test_a_stream_is_counted_and_shows_usage_only_if_asked(proxy, options, continues):
    await proxy.start(counts, continue_streams=continues)
    body = (
        {**HELLO, "stream": True} if options == "absent" else {**STREAM, "stream_options": options}
    )
    reply = await proxy.post(body, headers={"x-kvroute-tenant": "acme"})
    shown = USAGE_EVENT if options == {"include_usage": True} else b""
    assert reply.data == b"".join(TEXT) + shown + DONE
    await proxy.outcomes()
    assert proxy.director.usage.totals == {("acme", "m"): [50, 16, 7]}


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_only_an_event_of_nothing_but_usage_is_hidden(line_end):
    with_text = event({"choices": [{"text": "a"}], "usage": USAGE})
    for given, kept in ((USAGE_EVENT, b""), (with_text, with_text)):
        sent, shown = ((TEXT[0] + each + DONE).replace(b"\n", line_end) for each in (given, kept))
        assert usage.without_usage(sent) == shown


async def test_a_request_counts_once_however_long_its_reply_or_many_its_attempts(proxy):
    async def dies(call):
        call.die()

    async def embeds(call):
        call.reply({"data": [{"embedding": [0.25] * 600_000}], "usage": {"prompt_tokens": 9}})

    await proxy.start(dies, counts)
    assert (await proxy.post({"messages": HELLO["messages"]})).status == 200
    proxy.engines[1].script = embeds
    assert (await proxy.post({"model": "m", "input": "a"}, "/v1/embeddings")).status == 200
    await proxy.outcomes()
    assert proxy.director.usage.totals == {("", "m"): [59, 16, 7]}


async def test_hanging_up_is_not_free_and_a_refusal_is(proxy):
    async def talks(call):
        if not call.json.get("stream"):
            return call.reply({"error": {"message": "no"}}, 400)
        call.begin(*[chat_event("a")] * 20)
        return await call.hang()

    await proxy.start(talks)
    assert (await proxy.post(HELLO)).status == 400
    assert proxy.director.usage.totals == {}
    async with proxy.http.post("/v1/chat/completions", json=STREAM) as reply:
        await reply.content.readany()
    ((prompt, cached, output),) = (await until(lambda: proxy.director.usage.totals, "it")).values()
    assert (prompt > 1, cached, output) == (True, 0, 20)


async def test_tenants_that_clients_make_up_cannot_fill_the_metrics(proxy, monkeypatch):
    monkeypatch.setattr(usage, "MAX_SERIES", 2)
    await proxy.start(counts)
    for tenant in "abcda":
        await proxy.post(HELLO, headers={"x-kvroute-tenant": tenant})
    await proxy.outcomes()
    prompts = {tenant: sums[0] for (tenant, _), sums in proxy.director.usage.totals.items()}
    assert prompts == {"a": 100, "b": 50, usage.OTHERS: 100}


@pytest.fixture
def keys(tmp_path):
    path = tmp_path / "keys"
    path.write_text("few rpm=3\nsmall tpm=120\nbase models=m\ntuned models=sql,other\nfree\n")
    return path


async def ask(proxy, key, body=HELLO, path="/v1/chat/completions"):
    return await proxy.post(body, path, headers={"x-api-key": key})


@pytest.mark.parametrize(("key", "admitted"), [("few", 3), ("small", 2)])
async def test_a_key_beyond_its_limit_is_told_when_to_come_back(proxy, keys, key, admitted):
    await proxy.start(counts, api_keys_file=keys)
    replies = [await ask(proxy, key, body) for body in (STREAM, HELLO) * 3]
    assert [reply.status for reply in replies] == [200] * admitted + [429] * (6 - admitted)
    assert json.loads(replies[-1].data)["error"]["code"] == "rate_limit_exceeded"
    assert 1 <= int(replies[-1].headers["retry-after"]) <= 60
    assert proxy.metric("refusals_total", code="rate_limit_exceeded") == 6 - admitted
    assert (await ask(proxy, "free")).status == 200


async def test_tokens_that_never_ran_are_given_back(proxy, keys):
    await proxy.start(api_keys_file=keys)
    assert [(await ask(proxy, "small")).status for _ in range(3)] == [503] * 3


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_key_reaches_and_sees_only_its_models(proxy, keys, engine):
    await proxy.start(api_keys_file=keys)
    await proxy.add(answer, adapters=("sql",), engine=engine)
    for key, fields, status in (
        *(("base", {"model": "m"}, 200), ("base", {"model": None}, 200)),
        *(("base", {"model": "sql"}, 403), ("base", {"model": "m:sql"}, 403)),
        *(("base", {"lora_path": ["m", "sql"]}, 403), ("base", {"model": "x"}, 403)),
        *(("base", {"lora_request": {"lora_name": "sql"}}, 403), ("tuned", {"model": None}, 403)),
        *(("tuned", {"model": "sql"}, 200), ("tuned", {"model": "m"}, 403)),
    ):
        assert (await ask(proxy, key, {**HELLO, **fields})).status == status, (key, fields)
    for key, names in (("base", ["m"]), ("tuned", ["sql"]), ("free", ["m", "sql"])):
        listing = await (await proxy.http.get("/v1/models", headers={"x-api-key": key})).json()
        assert [model["id"] for model in listing["data"]] == names
