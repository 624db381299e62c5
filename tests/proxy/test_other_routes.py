"""Counting, scoring and audio; health; and browsers."""

import asyncio

import aiohttp
import pytest

from kvroute_common.errors import UserError
from kvroute_router.base import bodies, forms
from kvroute_router.base.errors import ApiError
from kvroute_router.requests.paths import PATHS, Work
from kvroute_router.routing.settings import RoutingSettings
from support.proxied import CHAT, HELLO, STREAM
from support.scripted import answer
from support.waiting import until

COUNT = "/v1/messages/count_tokens"
FORM_TYPE = "multipart/form-data; boundary=b"
ORIGIN = "https://chat.example.com"


def form(*fields):
    part = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    return b"".join(part % field for field in fields) + b"--b--\r\n"


async def test_each_listed_route_reaches_an_engine_unchanged(proxy):
    async def echoes(call):
        call.reply([call.target] if call.target == "/v1/rerank" else {"path": call.target})

    await proxy.start(echoes)
    paths = [path for path, work in PATHS.items() if work in (Work.POOL, Work.COUNT)]
    for path in paths:
        assert path.encode() in (await proxy.post(b'{"model": "m", "x": 1.50}', path)).data
        assert (await proxy.post({"model": "nobody"}, path)).status == 404
    calls = proxy.engines[0].calls
    assert [(c.target, c.body) for c in calls] == [(p, b'{"model": "m", "x": 1.50}') for p in paths]


async def test_counting_tokens_waits_for_no_prefill_and_uses_none(proxy):
    async def only_counts(call):
        if call.target.startswith(COUNT):
            call.reply({"input_tokens": 5})

    await proxy.start(only_counts, policy="kv", routing=RoutingSettings(saturation_tokens=1))
    chats = [
        {**STREAM, "messages": [{"role": "user", "content": f"{n} " * 9000}]} for n in range(4)
    ]
    busy = [asyncio.create_task(proxy.post(chat)) for chat in chats]
    await until(lambda: proxy.core.queue, "a queue")
    assert (await proxy.post(chats[0], f"{COUNT}?beta=true")).data == b'{"input_tokens":5}'
    assert proxy.director.usage.totals == {}
    for task in busy:
        task.cancel()
    await asyncio.wait(busy)


async def test_a_recording_goes_to_its_model_whole_and_may_be_answered_in_plain_text(proxy):
    async def transcribes(call):
        call.reply(b"1\n00:00:00,000 --> 00:00:01,000\nHello\n")

    await proxy.start()
    await proxy.add(transcribes, engine="sglang", ranks=2, max_model_len=448)
    sound = bytes(range(256)) * 8000

    async def send(model):
        data = aiohttp.FormData({"model": model, "response_format": "srt"})
        data.add_field("file", sound, filename="a.wav")
        return await proxy.http.post("/v1/audio/transcriptions", data=data)

    assert b"Hello" in await (await send("m")).read()
    assert sound in proxy.engines[0].calls[0].body
    assert (await send("nobody")).status == 404
    assert (await proxy.post(HELLO, "/v1/audio/transcriptions")).status == 415


def test_a_forms_model_can_be_renamed_and_its_file_is_only_a_file():
    file = (b"file", b'\r\n--a\r\nContent-Disposition: form-data; name="model"\r\n\r\nx')
    raw = form(file, (b"model", b"alias"), (b"empty", b""), (b"stream", b"true"))
    assert forms.decode(raw, FORM_TYPE) == {"model": "alias", "stream": True}
    assert bodies.edit(raw, {"model": "m", "cache_salt": "s"}) == raw.replace(b"alias", b"m")


def test_a_damaged_form_is_refused():
    raw = form((b"model", b"m"), (b"file", b"sound"))
    repeated, many = form((b"model", b"m"), (b"model", b"n")), form(*[(b"a", b"")] * 300)
    cut = [raw[:end] for end in range(len(raw) - 3)]
    for damaged in (repeated, many, raw.replace(b"name=", b"name*="), b"x" + raw, *cut):
        with pytest.raises(ApiError, match="not a valid form"):
            forms.decode(damaged, FORM_TYPE)


async def test_health_needs_no_key_and_turns_false_when_the_router_stops(proxy, tmp_path):
    (keys := tmp_path / "keys").write_text("k")
    await proxy.start(api_keys_file=keys)
    asked = (("GET", "/health"), ("HEAD", "/health"), ("GET", "/"))
    assert [(await proxy.http.request(*each)).status for each in asked] == [200] * 3
    assert await proxy.outcomes() == {}
    proxy.server.end_keep_alive()
    assert (await proxy.http.get("/health")).status == 503


async def test_only_named_origins_may_call_and_they_can_read_errors_too(proxy, tmp_path):
    async def allows_all(call):
        call.reply({"id": "1"}, headers=b"Access-Control-Allow-Origin: *\r\n")

    (keys := tmp_path / "keys").write_text("k")
    await proxy.start(allows_all, api_keys_file=keys, cors_origins=f"http://a:1, {ORIGIN}/")
    asked = {"origin": ORIGIN, "access-control-request-headers": "authorization, x-stainless-os"}
    preflight = await proxy.http.options(CHAT, headers=asked)
    assert preflight.headers["access-control-allow-headers"] == "authorization, x-stainless-os"
    replies = [await proxy.post(HELLO, headers={"origin": ORIGIN, "x-api-key": k}) for k in "kx"]
    for reply, status in zip((preflight, *replies), (200, 200, 401), strict=True):
        assert reply.status == status
        assert reply.headers.getall("access-control-allow-origin") == [ORIGIN]
    stranger = {"origin": f"{ORIGIN}.example.org", "x-api-key": "k"}
    assert (await proxy.http.options(CHAT, headers=stranger)).status == 403
    assert "access-control-allow-origin" not in (await proxy.post(HELLO, headers=stranger)).headers


async def test_an_origin_with_a_path_or_no_scheme_stops_the_start(proxy):
    for origin in ("chat.example.com", f"{ORIGIN}/app"):
        with pytest.raises(UserError, match="--cors-origins"):
            await proxy.start(answer, cors_origins=origin)
