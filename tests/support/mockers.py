"""Mockers in the test's own process, and clients for their HTTP and ZMQ sockets."""

import asyncio
import functools
import json
from contextlib import asynccontextmanager

import aiohttp
import msgspec
import zmq
import zmq.asyncio

from kvroute_mocker.config import MockerConfig
from kvroute_mocker.server import Mocker
from kvroute_router.prompts import load_encoder
from kvroute_router.prompts.builtin import WORDS
from support.waiting import until

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
ANY_PORT = "tcp://127.0.0.1:0"
ENGINES = ("vllm", "sglang", "trtllm")

builtin_encoder = functools.cache(lambda: load_encoder("builtin"))


def words(count, start=0):
    return "".join(f" {word}" for word in WORDS[start : start + count])


def user(text):
    return [{"role": "user", "content": text}]


def sse_events(text):
    lines = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def streamed_text(events):
    choices = [choice for event in events if event != "[DONE]" for choice in event["choices"]]
    return "".join(c["text"] if "text" in c else c["delta"]["content"] for c in choices)


def metric_values(text, name):
    lines = [line for line in text.splitlines() if line.startswith((f"{name}{{", f"{name} "))]
    return [float(line.rpartition(" ")[2]) for line in lines]


class MockerWithClient(Mocker):
    def __init__(self, session, **config):
        super().__init__(MockerConfig(**{"speedup": 100, **config}), builtin_encoder())
        self.session = session

    def open(self, path, headers=None, **body):
        return self.session.post(self.url + path, json=body, headers=headers)

    async def post(self, path, headers=None, status=200, **body):
        """The JSON body, or the list of a stream's events."""
        async with self.open(path, headers, **body) as response:
            text = await response.text()
            assert response.status == status, text
            return sse_events(text) if "stream" in response.content_type else json.loads(text)

    async def get(self, path, status=200, headers=None):
        async with self.session.get(self.url + path, headers=headers) as response:
            assert response.status == status
            is_json = response.content_type == "application/json"
            return await (response.json() if is_json else response.text())

    async def cached_tokens(self, prompt, headers=None, **body):
        reply = await self.post(COMPLETIONS, headers, prompt=prompt, max_tokens=1, **body)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    async def until_empty(self):
        def is_empty():
            stats = self.stats()
            return stats.requests_in_flight == stats.used_blocks == stats.held_blocks == 0

        await until(is_empty, "an engine with no request and no block in use", timeout=10)


@asynccontextmanager
async def zmq_socket(kind):
    with zmq.asyncio.Context() as context, context.socket(kind) as socket:
        socket.setsockopt(zmq.LINGER, 0)
        yield socket


async def replay_frames(address, first=0):
    async with zmq_socket(zmq.DEALER) as dealer, asyncio.timeout(30):
        dealer.connect(address)
        await dealer.send_multipart([b"", first.to_bytes(8, "big")])
        replies = [await dealer.recv_multipart()]
        while replies[-1][-2] != b"\xff" * 8:
            replies.append(await dealer.recv_multipart())
        return replies


async def replayed_events(address):
    batches = [msgspec.msgpack.decode(reply[-1]) for reply in (await replay_frames(address))[:-1]]
    return [event for _, events, _ in batches for event in events]


@asynccontextmanager
async def mocker_starter():
    """Gives `await start(**config)`, and closes every mocker that it started."""
    started = []
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def start(**config):
            started.append(MockerWithClient(session, **config))
            await started[-1].start()
            return started[-1]

        try:
            yield start
        finally:
            for mocker in started:
                await mocker.close()
