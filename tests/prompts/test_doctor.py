import asyncio
import contextlib
import itertools
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from click.testing import CliRunner

from kvroute.doctor import command
from kvroute.local_pool import local_pool
from kvroute_common.errors import UserError
from kvroute_router.config import RouterConfig
from kvroute_sidecar.config import SidecarConfig
from support.mockers import ANY_PORT, mocker_starter, user, words
from support.processes import free_port
from support.prompt_cases import CHAT, SMOL, TOOLS_TEMPLATE
from support.waiting import until


@pytest.fixture
async def start():
    async with mocker_starter() as start_mocker:
        yield start_mocker


async def doctor(*arguments):
    """The exit status, and each subject's verdict and text."""
    result = await asyncio.to_thread(
        CliRunner().invoke, command, list(map(str, arguments)), catch_exceptions=False
    )
    lines = [line.split(maxsplit=2) for line in result.stdout.split("\n\n")[0].splitlines()]
    return result.exit_code, {subject: f"{verdict} {text}" for verdict, subject, text in lines}


def problems(found):
    return {subject for subject, text in found.items() if text.startswith("PROBLEM")}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_sound_engine_passes_every_check(start, engine):
    mocker = await start(engine=engine, events=ANY_PORT, dp_size=1, api_key="k")
    flags = ["--events", mocker.events, "--engine-api-key", "k", "--events-seconds", 60]
    status, found = await doctor(f"{mocker.url}/v1/", "--tokenizer", "builtin", *flags)
    assert [text.split()[0] for text in found.values()] == ["ok"] * 5, found
    assert status == 0


async def test_sglangs_tokenizer_is_not_taken_from_its_served_name(start):
    _, found = await doctor((await start(engine="sglang")).url, "--events-seconds", 1)
    assert found["tokens"].startswith("ok Ours, from builtin")


async def test_tensorrt_llms_events_are_left_for_the_sidecar(start):
    mocker = await start(engine="trtllm")
    status, found = await doctor(mocker.url, "--tokenizer", "builtin")
    assert (status, found["events"].split()[0], found["tokens"].split()[0]) == (0, "unknown", "ok")
    assert (await mocker.post("/kv_cache_events"))[0]["event_id"] == 0
    _, found = await doctor(mocker.url, "--tokenizer", "builtin", "--chat-template", TOOLS_TEMPLATE)
    assert problems(found) == {"tokens"}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_events_that_are_off_name_the_flag(start, engine):
    status, found = await doctor((await start(engine=engine)).url, "--tokenizer", "builtin")
    assert (status, problems(found)) == (1, {"events"})
    assert "--kv-events-config" in found["events"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_two_ends_that_both_connect_are_told_apart(start, engine):
    address = f"tcp://127.0.0.1:{free_port()}"
    mocker = await start(engine=engine, events=address, events_connect=True)
    status, found = await doctor(mocker.url, "--events", address, "--events-seconds", 1)
    assert (status, problems(found)) == (1, {"events"})
    assert "listen there with --events-bind" in found["events"]
    status, found = await doctor(mocker.url, "--events-bind", address, "--events-seconds", 60)
    assert (status, found["events"].split()[0]) == (0, "ok")


@pytest.mark.parametrize(
    ("flag", "value"), [("--tokenizer", SMOL), ("--chat-template", TOOLS_TEMPLATE)]
)
async def test_other_tokens_name_the_flag_to_fix(start, flag, value):
    mocker = await start(events=ANY_PORT)
    status, found = await doctor(mocker.url, "--events", mocker.events, flag, value)
    assert (status, problems(found)) == (1, {"tokens"})
    assert f"the same {flag}" in found["tokens"]


@contextlib.asynccontextmanager
async def scripted_engine(owner, usage, name="m"):
    async def answer(request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": name, "owned_by": owner, "root": "builtin"}]})
        if request.path == "/v1/completions":
            return web.json_response({"usage": usage})
        raise web.HTTPNotFound

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with Server(app) as server:
        yield server.make_url("")


@pytest.mark.parametrize(
    ("owner", "details", "cache_flag", "load_flag"),
    [
        ("vllm", None, "--enable-prompt-tokens-details", "--disable-log-stats"),
        ("vllm", {"cached_tokens": 0}, "--enable-prefix-caching", "--disable-log-stats"),
        ("sglang", None, "--enable-cache-report", "--enable-metrics"),
    ],
)
async def test_missing_engine_flags_are_named(owner, details, cache_flag, load_flag):
    async with scripted_engine(owner, {"prompt_tokens_details": details}) as url:
        status, found = await doctor(url)
    assert (status, problems(found)) == (1, {"cache", "load"})
    assert cache_flag in found["cache"]
    assert load_flag in found["load"]


async def test_a_servers_words_stay_text():
    async with scripted_engine("vllm", {}, name="a\x1b[2J\nok") as url:
        _, found = await doctor(url)
    assert found["engine"] == r"ok vLLM serves a\x1b[2J\nok."


async def test_what_stops_the_examination_is_named(start):
    with pytest.raises(UserError, match="--engine-api-key"):
        await doctor((await start(api_key="k")).url)
    with pytest.raises(UserError, match="cannot use nonsense for events"):
        await doctor((await start()).url, "--events", "nonsense")
    async with scripted_engine("someone", {}) as url:
        with pytest.raises(UserError, match="pass --engine"):
            await doctor(url)


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "127.0.0.1:99999", "127.0.0.1:{port}"])
def test_a_bad_address_gives_one_error_and_no_traceback(url):
    argv = [sys.executable, "-m", "kvroute", "doctor", url.format(port=free_port())]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode != 0
    assert "Error:" in done.stderr
    assert "Traceback" not in done.stderr


@contextlib.asynccontextmanager
async def router_for(mocker, **config):
    sidecar = SidecarConfig(
        pool="default", worker_id="w", engine_url=mocker.url, events=mocker.events
    )
    config = RouterConfig(port=0, admin_port=0, **{"tokenizer": "builtin", **config})
    async with local_pool(config, [sidecar]) as router:
        await router.wait_until_ready()
        yield router


async def examine_under_traffic(mocker, router, is_conclusive):
    starts = itertools.count()

    async def examine():
        for _ in range(5):
            body = {"model": "mock", "messages": user(words(200, next(starts))), "max_tokens": 1}
            async with mocker.session.post(router.url + CHAT, json=body) as response:
                assert response.status == 200
        status, found = await doctor(router.admin_url)
        return is_conclusive(found) and (status, found)

    return await until(examine, "a conclusive report", timeout=90)


async def test_a_sound_router_passes_once_it_has_seen_traffic(start):
    mocker = await start(events=ANY_PORT, replay=ANY_PORT)
    async with router_for(mocker) as router:
        status, found = await doctor(router.admin_url)
        assert (status, found["tokens"].split()[0]) == (0, "unknown")
        status, found = await examine_under_traffic(
            mocker, router, lambda found: all(text.startswith("ok") for text in found.values())
        )
        assert (status, list(found)) == (0, ["workers", "events", "tokens"])
        with pytest.raises(UserError, match="give its admin port"):
            await doctor(router.url)


@pytest.mark.parametrize(
    ("events", "config", "subject", "cause"),
    [
        (ANY_PORT, {"tokenizer": SMOL}, "tokens", "the same --tokenizer"),
        (ANY_PORT, {"chat_template": TOOLS_TEMPLATE}, "tokens", "the same --chat-template"),
        (None, {}, "events", "--kv-events-config"),
    ],
    ids=["tokenizer", "template", "events"],
)
async def test_a_router_that_routes_blind_is_told_why(start, events, config, subject, cause):
    mocker = await start(events=events)
    async with router_for(mocker, **config) as router:
        status, found = await examine_under_traffic(mocker, router, lambda f: cause in f[subject])
    assert status == 1
    assert subject in problems(found)


async def test_a_router_of_several_pools_has_each_examined(start, tmp_path):
    mocker = await start(events=ANY_PORT, replay=ANY_PORT)
    path = tmp_path / "models.yaml"
    path.write_text("pools: [{pool: default}, {pool: empty}, {pool: typo, polcy: kv}]")
    async with router_for(mocker, models_file=path) as router:

        async def examine():
            result = await asyncio.to_thread(CliRunner().invoke, command, [router.admin_url])
            assert result.exit_code == 1 and result.stdout, result.exception
            return "ok      workers  default: 1 of 1" in result.stdout and result.stdout

        report = await until(examine, "the worker")
    assert "PROBLEM workers  empty: The router knows no worker" in report
    assert "PROBLEM pool     typo: Not running" in report
