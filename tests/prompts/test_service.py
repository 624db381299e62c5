"""PromptService against small HTTP engines that tokenize with an encoder of their own."""

import asyncio
import codecs
import contextlib
import json
import threading

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from kvroute_common.errors import UserError
from kvroute_router.base.prompt import PromptError
from kvroute_router.engines import dialect_of
from kvroute_router.prompts import PromptEncoder, load_encoder, service
from kvroute_router.prompts.matcher import Job, Matcher
from kvroute_router.prompts.model_files import HubUnreachableError, read_model_files
from kvroute_router.prompts.service import PromptService
from support.processes import free_port
from support.prompt_cases import (
    ASK,
    CHAT,
    COMPLETIONS,
    SMOL,
    SYSTEM,
    TOOLS_TEMPLATE,
    capture,
    said,
    unpack,
)
from support.waiting import until

VLLM = dialect_of("vllm")
BODY = {"model": "m", "messages": [SYSTEM, ASK]}
LONG = {"messages": [said("user", " word" * 128_000)]}


class Engine:
    def __init__(self, encoder, key=None, renders=False, reply=None):
        self.encoder, self.key, self.renders, self.reply = encoder, key, renders, reply
        self.calls = []

    async def handle(self, request):
        body = await request.json()
        self.calls.append((request.path, body))
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.Response(status=401)
        if self.reply:
            return web.Response(**self.reply)
        if request.path == "/tokenize":
            path, field = CHAT if "messages" in body else COMPLETIONS, "tokens"
        elif self.renders:
            path, field = request.path.removesuffix("/render"), "token_ids"
        else:
            return web.Response(status=403)
        body.pop("chat_template", None)
        return web.json_response({field: unpack(self.encoder.encode(path, body, "vllm")[0].tokens)})


@pytest.fixture
async def start():
    async with contextlib.AsyncExitStack() as stack:

        async def start_service(*engines, tokenizer=None, template=None, key=None, dead=0):
            urls = [f"http://127.0.0.1:{free_port()}" for _ in range(dead)]
            for engine in engines:
                app = web.Application()
                app.router.add_post("/{path:.*}", engine.handle)
                urls.append(str((await stack.enter_async_context(Server(app))).make_url("")))
            prompts = PromptService(tokenizer, template, lambda: urls, key)
            stack.push_async_callback(prompts.close)
            await prompts.start()
            return prompts

        yield start_service


async def matched(prompts, body=BODY, path=CHAT, authorization=None):
    return await Matcher(prompts).match(
        Job(path, body, json.dumps(body).encode(), VLLM, authorization)
    )


async def ask(*arguments, **options):
    match = await matched(*arguments, **options)
    assert match.reason is None
    return match.prompts


async def reason_of(*arguments, **options):
    try:
        return (await matched(*arguments, **options)).reason
    except PromptError as error:
        return error.reason


async def test_with_a_tokenizer_no_engine_is_asked(start, encoder):
    engine = Engine(encoder)
    prompts = await start(engine, tokenizer="builtin")
    assert await ask(prompts) == encoder.encode(CHAT, BODY, "vllm")
    assert await ask(prompts, LONG) == encoder.encode(CHAT, LONG, "vllm")
    assert await reason_of(prompts, {"messages": [7]}) == "invalid_request"
    assert engine.calls == []


async def test_token_ids_need_neither_a_tokenizer_nor_an_engine(start):
    prompts = await start()
    assert unpack((await ask(prompts, {"prompt": [5, 6]}, COMPLETIONS))[0].tokens) == [5, 6]
    assert await reason_of(prompts) == "no_tokenizer"


@pytest.mark.parametrize("renders", [True, False], ids=["render", "tokenize"])
async def test_engines_give_the_ids_that_vllm_ran(start, smol_with_tools, renders):
    engine = Engine(smol_with_tools, renders=renders)
    prompts = await start(engine)
    rows = capture("vllm-set-b")
    for row in rows:
        (prompt,) = await ask(prompts, row["request"], row["path"])
        assert unpack(prompt.tokens) == row["prompt_token_ids"], row["name"]
    assert len(engine.calls) == len(rows) + (0 if renders else len({row["path"] for row in rows}))


async def test_calls_are_spread_over_the_engines_and_pass_a_dead_one(start, encoder):
    engines = [Engine(encoder, renders=True) for _ in range(3)]
    prompts = await start(*engines, dead=1)
    for _ in range(12):
        assert await ask(prompts) == encoder.encode(CHAT, BODY, "vllm")
    assert all(3 <= len(engine.calls) <= 5 for engine in engines)


async def test_engines_get_the_clients_credentials_unless_the_router_has_a_key(start, encoder):
    prompts = await start(Engine(encoder, key="secret"))
    assert await ask(prompts, authorization="Bearer secret")
    assert await reason_of(prompts, authorization="Bearer wrong") == "engine"
    prompts = await start(Engine(encoder, key="secret"), key="secret")
    assert await ask(prompts, authorization="Bearer for-the-router")


@pytest.mark.parametrize(
    "reply",
    [
        {"status": 500},
        {"status": 404},
        {"status": 307, "headers": {"Location": "/elsewhere"}},
        {"text": "<html>"},
        {"text": '{"tokens": [-1], "token_ids": "a"}'},
    ],
)
async def test_an_engine_that_gives_no_ids_is_blamed(start, encoder, reply):
    engine = Engine(encoder, reply=reply)
    assert await reason_of(await start(engine)) == "engine"
    assert "/elsewhere" not in dict(engine.calls)


async def test_media_are_not_sent_to_an_engine_whose_sidecar_cannot_name_them(start, encoder):
    engine = Engine(encoder, renders=True)
    picture = said("user", [{"type": "image_url", "image_url": {"url": "data:,picture"}}])
    (prompt,) = await ask(await start(engine), {"messages": [SYSTEM, picture]})
    assert encoder.decode(unpack(prompt.tokens)) == "<|turn|>system\nBe brief.<|end|>\n"
    assert not prompt.exact
    assert "picture" not in repr(engine.calls)


async def test_what_cannot_be_rendered_here_goes_to_an_engine(start, encoder, model_folder):
    expected = encoder.encode(CHAT, BODY, "vllm")
    engine = Engine(encoder, renders=True)
    prompts = await start(engine, tokenizer="builtin")
    assert await ask(prompts, BODY | {"chat_template": "{{ 1 }}"}) == expected
    assert len(engine.calls) == 1
    for files in ({"tokenizer.json": None, "config.json": {"model_type": "x"}}, {}):
        assert await ask(await start(engine, tokenizer=model_folder(files))) == expected


async def test_a_bad_path_or_template_stops_the_start(start, tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        await start(tokenizer=str(tmp_path / "absent"))
    (tmp_path / "bad.jinja").write_text("{% if %}")
    with pytest.raises(UserError, match="not valid Jinja"):
        await start(template=tmp_path / "bad.jinja")


async def test_the_first_reported_model_is_loaded(start, encoder, tmp_path):
    prompts = await start()
    prompts.use_model("builtin")
    prompts.use_model(str(tmp_path / "absent"))
    assert prompts.loading
    await until(lambda: not prompts.loading, "the tokenizer")
    assert await ask(prompts) == encoder.encode(CHAT, BODY, "vllm")


async def test_engines_tokenize_while_the_hub_hangs_and_fails(start, encoder, monkeypatch):
    hub_answers = threading.Event()
    outcomes = iter([HubUnreachableError("down"), HubUnreachableError("down"), encoder])

    def load(*_):
        hub_answers.wait()
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(service, "load_encoder", load)
    monkeypatch.setattr(service, "HUB_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(service, "RETRY_SECONDS_MIN", 0.01)
    engine = Engine(encoder, renders=True)
    prompts = await start(engine, tokenizer="some/model")

    async def is_local():
        calls = len(engine.calls)
        assert await ask(prompts) == encoder.encode(CHAT, BODY, "vllm")
        return len(engine.calls) == calls

    assert not await is_local()
    hub_answers.set()
    await until(is_local, "the tokenizer")


@pytest.mark.parametrize("body", [LONG, {"messages": [ASK] * 500}], ids=["long", "many turns"])
async def test_heavy_prompts_leave_the_loop_free(start, monkeypatch, body):
    prompts = await start(tokenizer="builtin")
    encode, may_finish, loop_thread = PromptEncoder.encode, threading.Event(), threading.get_ident()

    def held_encode(self, path, given, engine):
        if given is body:
            assert threading.get_ident() != loop_thread
            may_finish.wait(60)
        return encode(self, path, given, engine)

    monkeypatch.setattr(PromptEncoder, "encode", held_encode)
    running, abandoned = (asyncio.create_task(ask(prompts, body)) for _ in range(2))
    await asyncio.sleep(0)
    assert await ask(prompts)
    abandoned.cancel()
    assert not running.done()
    may_finish.set()
    assert await running == await ask(prompts, body)


async def test_diagnosis_names_the_part_that_differs(start, encoder, smol):
    async def diagnose(*engines, **options):
        return await (await start(*engines, tokenizer="builtin", **options)).diagnose(VLLM)

    assert await diagnose(Engine(encoder)) == "agree"
    assert await diagnose(Engine(smol)) == "tokenizer"
    assert await diagnose(Engine(encoder), template=TOOLS_TEMPLATE) == "template"
    assert await diagnose(Engine(encoder, reply={"status": 404})) == "unknown"
    assert await diagnose() == "unknown"


@pytest.mark.parametrize(
    "reading", [{"rebuild": False}, {"rebuild": True, "keep_bom": True}], ids=["file as is", "bom"]
)
async def test_diagnosis_adopts_the_engines_reading_of_the_same_files(start, tmp_path, reading):
    template = tmp_path / "saved-with-bom.jinja"
    template.write_bytes(codecs.BOM_UTF8 + TOOLS_TEMPLATE.read_bytes())
    theirs = PromptEncoder(read_model_files(SMOL, template), **reading)
    body = {"messages": [said("user", "a   1")]}
    prompts = await start(Engine(theirs), tokenizer=SMOL, template=template)
    assert await ask(prompts, body) == load_encoder(SMOL, TOOLS_TEMPLATE).encode(CHAT, body, "vllm")
    assert await ask(prompts, body) != theirs.encode(CHAT, body, "vllm")
    assert await prompts.diagnose(VLLM) == "agree"
    assert await ask(prompts, body) == theirs.encode(CHAT, body, "vllm")


async def test_a_fault_in_showing_tools_does_not_hide_the_engines_reading(start, tmp_path):
    template = tmp_path / "other-tools.jinja"
    template.write_text("{{ 'Tools!' if tools }}" + TOOLS_TEMPLATE.read_text())
    theirs = PromptEncoder(read_model_files(SMOL, template), rebuild=False)
    prompts = await start(Engine(theirs), tokenizer=SMOL, template=TOOLS_TEMPLATE)
    body = {"messages": [said("user", "a   1")]}
    assert await ask(prompts, body) != theirs.encode(CHAT, body, "vllm")
    assert await prompts.diagnose(VLLM) == "template"
    assert await ask(prompts, body) == theirs.encode(CHAT, body, "vllm")
