"""Requests with an exact number of tokens, and a client that streams them."""

import asyncio
import json
import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import aiohttp
import msgspec

from benchmarks.rig.processes import BenchmarkError

MODEL = "m"
WORD_START = "\u0120"


class Request(NamedTuple):
    path: str
    body: bytes


class Answer(NamedTuple):
    ttft_seconds: float
    events: int
    failure: str


class Vocabulary:
    """Short words that are one token each."""

    def __init__(self, model: Path) -> None:
        tokens = json.loads((model / "tokenizer.json").read_bytes())["model"]["vocab"]
        words = ((token[1:], id_) for token, id_ in tokens.items() if token[0] == WORD_START)
        self.ids: dict[str, int] = {
            word: id_
            for word, id_ in words
            if word.isascii() and word.isalpha() and word.islower() and 2 <= len(word) <= 6
        }
        self.words = sorted(self.ids)

    def text(self, tokens: int) -> str:
        return " " + " ".join(random.choices(self.words, k=tokens))

    def code(self, tokens: int) -> str:
        """About so many tokens, with the brackets, quotes and line breaks that agents send."""
        line = ' %s %s %s = %s({" %s": [ %s, %s]}, " %s %s %s %s")\n'
        lines = (line % tuple(random.choices(self.words, k=11)) for _ in range(tokens // 21))
        return "".join(lines)


def _request(path: str, output_tokens: int, **fields: object) -> Request:
    common = {"model": MODEL, "stream": True, "max_tokens": output_tokens, "ignore_eos": True}
    return Request(path, msgspec.json.encode(common | fields))


def chat(user: str, output_tokens: int = 1, system: str = "Be brief.") -> Request:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return _request("/v1/chat/completions", output_tokens, messages=messages)


def conversation(texts: Sequence[str]) -> Request:
    roles = ("user", "assistant")
    messages = [{"role": roles[number % 2], "content": text} for number, text in enumerate(texts)]
    system = {"role": "system", "content": "Be brief."}
    return _request("/v1/chat/completions", 1, messages=[system, *messages])


def completion(prompt: str | list[int], output_tokens: int = 1) -> Request:
    return _request("/v1/completions", output_tokens, prompt=prompt)


def random_ids(tokens: int) -> list[int]:
    return random.choices(range(100, 49_000), k=tokens)


@dataclass(frozen=True)
class Client:
    http: aiohttp.ClientSession
    url: str

    async def send(self, request: Request) -> Answer:
        started, ttft_seconds, events, tail = time.monotonic(), 0.0, 0, b""
        headers = {"content-type": "application/json"}
        try:
            posted = self.http.post(self.url + request.path, data=request.body, headers=headers)
            async with posted as response:
                async for data in response.content.iter_any():
                    ttft_seconds = ttft_seconds or time.monotonic() - started
                    events += data.count(b"data: {")
                    tail = (tail + data)[-400:]
        except (aiohttp.ClientError, TimeoutError) as error:
            return Answer(ttft_seconds, events, repr(error))
        done = response.status == 200 and b"[DONE]" in tail and b'"error"' not in tail
        return Answer(ttft_seconds, events, "" if done else f"{response.status} {tail!r}")

    async def serves(self) -> bool:
        return not (await self.send(completion(" hello"))).failure

    async def closed_loop(
        self, requests: Iterable[Request], concurrency: int, ramp_seconds: float = 0.0
    ) -> list[Answer]:
        remaining, answers = iter(requests), []

        async def user(number: int) -> None:
            await asyncio.sleep(ramp_seconds * number / concurrency)
            for request in remaining:
                answers.append(await self.send(request))

        await asyncio.gather(*map(user, range(concurrency)))
        return answers


def require_success(answers: Sequence[Answer]) -> Sequence[Answer]:
    if failures := [answer.failure for answer in answers if answer.failure]:
        raise BenchmarkError(f"{len(failures)} of {len(answers)} requests failed: {failures[0]}")
    return answers
