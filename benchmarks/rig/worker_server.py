"""Workers that speak vLLM's wire and cost almost nothing, so that the routers are what is measured.

Usage: worker_server MODEL_DIR CACHE_BLOCKS HTTP_PORT,EVENTS_PORT,REPLAY_PORT...

Each has an LRU prefix cache and prefills one prompt at a time. It counts its own hits, and shares
no code with kvroute, so it judges every router alike.
"""

import asyncio
import sys
import time
from collections import OrderedDict, deque
from functools import lru_cache
from typing import Any

import msgspec
import uvloop
import zmq
import zmq.asyncio
from aiohttp import web
from tokenizers import Tokenizer

from benchmarks.rig.load import MODEL, WORD_START
from benchmarks.rig.workers import BLOCK_SIZE, Pace, Stats

STARTED = time.time()
REPLAY_BATCHES = 10_000


class Encoder:
    def __init__(self, model: str) -> None:
        self._tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json").compile()
        with open(f"{model}/tokenizer.json", "rb") as file:
            tokens = msgspec.json.decode(file.read())["model"]["vocab"]
        # A conversation sends every message again with each turn.
        self._tokenized = lru_cache(2048)(self._tokenize)
        self._words = {token[1:]: id_ for token, id_ in tokens.items() if token[0] == WORD_START}

    def _text(self, text: str) -> list[int]:
        if text.startswith(" "):
            try:
                return [self._words[word] for word in text.split()]
            except KeyError:
                pass
        return self._tokenized(text)

    def _tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def prompt(self, body: dict[str, Any]) -> list[int]:
        if (prompt := body.get("prompt")) is not None:
            return prompt if isinstance(prompt, list) else self._text(prompt)
        parts = []
        for message in body["messages"]:
            parts += [f"<|im_start|>{message['role']}\n", message["content"], "<|im_end|>\n"]
        return [id_ for part in (*parts, "<|im_start|>assistant\n") for id_ in self._text(part)]


class Cache:
    def __init__(self, capacity_blocks: int, events_port: int, replay_port: int) -> None:
        self.capacity_blocks = capacity_blocks
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._batches: deque[list[bytes]] = deque(maxlen=REPLAY_BATCHES)
        self._sequence = 0
        self._events: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUB)
        self._events.bind(f"tcp://127.0.0.1:{events_port}")
        self._replay = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
        self._replay.bind(f"tcp://127.0.0.1:{replay_port}")

    async def serve_replays(self) -> None:
        while True:
            asker, *_, first = await self._replay.recv_multipart()
            for frames in [frames for frames in self._batches if frames[1] >= first]:
                await self._replay.send_multipart([asker, b"", *frames])
            await self._replay.send_multipart([asker, b"", b"", b"\xff" * 8, b""])

    def matched(self, hashes: list[int]) -> int:
        return next((i for i, block in enumerate(hashes) if block not in self._blocks), len(hashes))

    def store(self, ids: list[int], hashes: list[int]) -> None:
        known, events = self.matched(hashes), list[dict[str, object]]()
        for block in reversed(hashes):  # Tails are evicted before heads.
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        excess = len(self._blocks) - self.capacity_blocks
        evicted = [self._blocks.popitem(last=False)[0] for _ in range(excess)]
        if known < len(hashes):
            tokens = ids[known * BLOCK_SIZE : len(hashes) * BLOCK_SIZE]
            events.append(
                stored_event(hashes[known:], hashes[known - 1] if known else None, tokens)
            )
        if evicted:
            events.append(removed_event(evicted))
        if events:
            self._batches.append(event_frames(self._sequence, events))
            self._events.send_multipart(self._batches[-1])
            self._sequence += 1


def stored_event(hashes: list[int], parent: int | None, ids: list[int]) -> dict[str, object]:
    return {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": ids,
        "block_size": BLOCK_SIZE,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
    }


def removed_event(hashes: list[int]) -> dict[str, object]:
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"}


def event_frames(sequence: int, events: list[dict[str, object]]) -> list[bytes]:
    return [b"", sequence.to_bytes(8, "big"), msgspec.msgpack.encode([time.time(), events, 0])]


def _block_hashes(ids: list[int]) -> list[int]:
    parent, hashes = 0, []
    for start in range(0, len(ids) - BLOCK_SIZE + 1, BLOCK_SIZE):
        parent = hash((parent, *ids[start : start + BLOCK_SIZE])) & (2**63 - 1)
        hashes.append(parent)
    return hashes


def _chunk(is_chat: bool, finish_reason: str | None) -> bytes:
    piece: dict[str, object] = {"delta": {"content": " word"}} if is_chat else {"text": " word"}
    chunk = {
        "id": "cmpl-00000-0",
        "object": "chat.completion.chunk" if is_chat else "text_completion",
        "created": 1,
        "model": MODEL,
        "choices": [{"index": 0, **piece, "logprobs": None, "finish_reason": finish_reason}],
    }
    return b"data: " + msgspec.json.encode(chunk) + b"\n\n"


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


class Worker:
    def __init__(self, encoder: Encoder, cache: Cache) -> None:
        self._encoder, self._cache = encoder, cache
        self._pace, self._stats = Pace(), Stats()
        self._waiting = self._held_blocks = 0
        self._free_at = 0.0

    async def generate(self, request: web.Request) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read())
        ids, is_chat = self._encoder.prompt(body), "chat" in request.path
        self._stats.active_requests += 1
        self._held_blocks += len(ids) // BLOCK_SIZE
        try:
            await self._prefill(ids)
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            chunk = _chunk(is_chat, None)
            for _ in range((body.get("max_tokens") or body["max_completion_tokens"]) - 1):
                await response.write(chunk)
                await asyncio.sleep(self._pace.decode_seconds)
            while self._pace.holds_streams_open:
                await asyncio.sleep(self._pace.decode_seconds)
            await response.write_eof(_chunk(is_chat, "length") + b"data: [DONE]\n\n")
            return response
        finally:
            self._stats.active_requests -= 1
            self._held_blocks -= len(ids) // BLOCK_SIZE

    async def _prefill(self, ids: list[int]) -> None:
        hashes = _block_hashes(ids)
        hit_tokens, now = self._cache.matched(hashes) * BLOCK_SIZE, time.monotonic()
        if self._free_at > now:
            self._waiting += 1
            asyncio.get_running_loop().call_later(self._free_at - now, self._stop_waiting)
        pace, new_tokens = self._pace, len(ids) - hit_tokens
        token_seconds = pace.prefill_seconds + (hit_tokens + new_tokens / 2) * pace.pair_seconds
        seconds = pace.prompt_seconds + new_tokens * token_seconds
        self._stats.prefill_seconds += seconds
        self._free_at = max(now, self._free_at) + seconds
        self._stats.prompt_tokens += len(ids)
        self._stats.hit_tokens += hit_tokens
        self._stats.ttft_seconds += self._free_at - now
        await asyncio.sleep(self._free_at - now)
        self._cache.store(ids, hashes)

    def _stop_waiting(self) -> None:
        self._waiting -= 1

    def _metrics(self) -> str:
        labels, blocks = f'{{engine="0",model_name="{MODEL}"}}', self._cache.capacity_blocks
        layout = f'{{block_size="{BLOCK_SIZE}",engine="0",num_gpu_blocks="{blocks}"}}'
        return (
            f"process_start_time_seconds {STARTED}\n"
            f"vllm:num_requests_running{labels} {self._stats.active_requests - self._waiting}\n"
            f"vllm:num_requests_waiting{labels} {self._waiting}\n"
            f"vllm:kv_cache_usage_perc{labels} {min(1, self._held_blocks / blocks)}\n"
            f"vllm:cache_config_info{layout} 1\n"
        )

    async def answer(self, request: web.Request) -> web.Response:
        match request.path:
            case "/health":
                return web.Response()
            case "/metrics":
                return web.Response(text=self._metrics())
            case "/version":
                return _json({"version": "0.11.0"})
            case "/v1/models":
                model = {"id": MODEL, "object": "model", "owned_by": "vllm", "root": MODEL}
                return _json({"object": "list", "data": [{**model, "max_model_len": 131_072}]})
            case "/v1/chat/completions/render" | "/v1/completions/render":
                rendered = {"token_ids": self._encoder.prompt(await request.json())}
                return _json(rendered if "chat" in request.path else [rendered])
            case "/pace":
                self._pace = msgspec.json.decode(await request.read(), type=Pace)
                return web.Response()
            case "/stats":
                return _json(self._stats)
        return web.Response(status=404)


async def serve(model: str, capacity_blocks: str, *port_triples: str) -> None:
    encoder, caches = Encoder(model), []
    for triple in port_triples:
        port, events_port, replay_port = map(int, triple.split(","))
        caches.append(Cache(int(capacity_blocks), events_port, replay_port))
        worker, app = Worker(encoder, caches[-1]), web.Application(client_max_size=2**30)
        for path in ("/v1/chat/completions", "/v1/completions"):
            app.router.add_post(path, worker.generate)
            # A large pool's workers are all this one, each under a URL of its own.
            app.router.add_post("/as/{name}" + path, worker.generate)
        app.router.add_route("*", "/{path:.*}", worker.answer)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start()
    await asyncio.gather(*(cache.serve_replays() for cache in caches))


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
