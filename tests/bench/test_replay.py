"""The live client, against a small OpenAI server that records what it is sent."""

import asyncio
import json
import sys

import pytest
from aiohttp import web
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from kvroute_bench.bench_command import command
from kvroute_bench.live import replay
from kvroute_bench.live.stream import StreamReader
from kvroute_bench.traces import Logged, Request, Trace
from kvroute_common.errors import UserError
from kvroute_common.serving import listen
from kvroute_router.prompts import load_encoder
from support.processes import free_port

TRACE = Trace([Request(0, 40, 3, (0, 1, 2)), Request(0.01, 32, 3, (0, 3))], chunk_tokens=16)


def event(**fields):
    return f"data: {json.dumps(fields)}\r\n\r\n".encode()


TOKEN = event(choices=[{"text": " a"}])
LAST_TOKEN = event(choices=[{"text": " b", "finish_reason": "length"}])
USAGE = event(usage={"prompt_tokens": 40, "prompt_tokens_details": {"cached_tokens": 10}})


class Server:
    def __init__(self):
        self.received = []
        self.key = None
        self.status, self.answer = 200, TOKEN + LAST_TOKEN + USAGE + b"data: [DONE]\n\n"

    async def handle(self, request):
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            return web.Response(status=401)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "served"}]})
        self.received.append((request.path, await request.json()))
        if self.answer is None:
            await asyncio.Event().wait()
        return web.Response(status=self.status, body=self.answer, content_type="text/event-stream")


@pytest.fixture
async def server():
    server = Server()
    runner = web.ServerRunner(web.Server(server.handle, handler_cancellation=True))
    server.url = f"http://127.0.0.1:{await listen(runner, '127.0.0.1', 0)}"
    yield server
    await runner.cleanup()


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/chat/completions"])
async def test_the_hit_rate_is_the_engines_own_count(server, suffix):
    summary = await replay(TRACE, server.url + suffix)
    assert (summary.requests, summary.failed, summary.hit_rate) == (2, 0, 0.25)
    assert {(path, body["model"]) for path, body in server.received} == {
        ("/v1/completions", "served")
    }


async def test_a_hit_rate_that_nobody_reported_is_unknown(server):
    server.answer = LAST_TOKEN + event(usage={"prompt_tokens": 40})
    assert (await replay(TRACE, server.url)).hit_rate is None


@pytest.mark.parametrize("form", ["text", "chat", "ids"])
async def test_prompts_have_the_traces_lengths_and_sharing(server, form):
    await replay(TRACE, server.url, form=form)
    prompts = [body.get("prompt") or body["messages"][0]["content"] for _, body in server.received]
    if form != "ids":
        encoder = load_encoder("builtin")
        prompts = [memoryview(encoder.encode_text(text)).cast("I").tolist() for text in prompts]
    assert sorted(map(len, prompts)) == [32, 40]
    first, second = prompts
    assert first[:16] == second[:16]
    assert first[16:32] != second[16:32]


async def test_only_a_prompt_seed_makes_two_runs_share_prompts(server):
    for seed in (None, None, 7, 7):
        await replay(TRACE.first(1), server.url, prompt_seed=seed)
    first, second, third, fourth = (body["prompt"] for _, body in server.received)
    assert first != second
    assert third == fourth


async def test_a_logged_request_keeps_its_fields(server):
    body = {"model": "old", "messages": [{"role": "user", "content": "hi"}], "temperature": 0}
    logged = Request(0, 0, 200, logged=Logged("/v1/chat/completions", body))
    await replay(Trace([logged]), server.url, model="new")
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    assert server.received == [("/v1/chat/completions", {**body, "model": "new", **streaming})]


@pytest.mark.parametrize(
    ("status", "answer", "reason"),
    [
        (429, b'{"error": {"message": "busy\\u001b[2J"}}', "HTTP 429: busy [2J"),
        (200, TOKEN, "the stream ended before the answer did"),
        (200, TOKEN + event(error={"message": "lost"}), "error in the stream: lost"),
        (200, b"data: <html>\n\n", "an event is not in OpenAI's format"),
    ],
)
async def test_failures_are_counted_by_cause(server, status, answer, reason):
    server.status, server.answer = status, answer
    summary = await replay(TRACE, server.url)
    assert (summary.failed, summary.errors, summary.ttft_mean_ms) == (2, {reason: 2}, None)


async def test_a_silent_server_times_out(server):
    server.answer = None
    assert (await replay(TRACE, server.url, timeout_s=1)).errors == {"timed out": 2}


async def test_a_wrong_address_or_key_fails_before_any_request(server):
    with pytest.raises(UserError, match="cannot reach"):
        await replay(TRACE, f"127.0.0.1:{free_port()}", model="m")
    server.key = "right"
    with pytest.raises(UserError, match="--api-key"):
        await replay(TRACE, server.url, api_key="wrong")
    assert (await replay(TRACE, server.url, api_key="right")).failed == 0


@pytest.mark.parametrize(("status", "exit_status", "failed"), [(200, 0, 0), (500, 1, 3)])
async def test_the_command_prints_json_and_fails_with_its_requests(
    server, status, exit_status, failed
):
    server.status = status
    arguments = f"-m kvroute bench hot --limit 3 --speed 100 --json --url {server.url}".split()
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    assert (process.returncode, json.loads(output)["failed"]) == (exit_status, failed)


@given(st.integers(1, 50))
def test_token_times_survive_any_split_and_skip_the_role_chunk(piece_bytes):
    role = event(choices=[{"delta": {"role": "assistant", "content": ""}}])
    word = event(choices=[{"delta": {"content": "é"}}])
    gaps = []
    reader = StreamReader(gaps.append)
    for now, data in [(1, role), (2, word), (5, word), (9, LAST_TOKEN + USAGE)]:
        for start in range(0, len(data), piece_bytes):
            reader.feed(data[start : start + piece_bytes], now)
    assert (reader.first_token_at(), gaps, reader.cached_tokens) == (2, [3, 4], 10)


async def test_users_of_a_log_are_warned_that_they_share_its_text(server, tmp_path, caplog):
    (log := tmp_path / "log.jsonl").write_text('{"prompt": "hi"}')
    flags = [str(log), "--url", server.url, "--users", "2", "--seconds", "0.1"]
    await asyncio.to_thread(CliRunner().invoke, command, flags, catch_exceptions=False)
    assert "hit each other's cache" in caplog.text
