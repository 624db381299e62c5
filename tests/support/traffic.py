"""Clients for a pool of mockers: single chats, and steady load."""

import asyncio
import json
import random
from itertools import count
from typing import NamedTuple

import aiohttp

from kvroute_router.prompts.builtin import WORDS
from support.stack import MODEL
from support.waiting import until

CHAT = "/v1/chat/completions"


def chat_body(seed, words=64, tokens=8, stream=True):
    """The same seed gives the same prompt, and so the same answer from any mocker."""
    text = " " + " ".join(word.strip() for word in random.Random(seed).choices(WORDS, k=words))
    messages = [{"role": "user", "content": text}]
    return {"model": MODEL, "messages": messages, "max_tokens": tokens, "stream": stream}


class Answer(NamedTuple):
    body: dict
    worker: str | None
    text: str
    # None when the answer is whole.
    error: object


async def read_answer(body, response):
    worker, data = response.headers.get("x-kvroute-worker"), await response.read()
    if response.status != 200:
        return Answer(body, worker, "", (response.status, data))
    if not body["stream"]:
        return Answer(body, worker, json.loads(data)["choices"][0]["message"]["content"], None)
    *payloads, last = [event.removeprefix(b"data: ") for event in data.split(b"\n\n")[:-1]]
    choices = [choice for payload in payloads for choice in json.loads(payload).get("choices", ())]
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    is_whole = last == b"[DONE]" and choices and choices[-1]["finish_reason"]
    return Answer(body, worker, text, None if is_whole else data[-300:])


async def chat(http, url, body, **options):
    try:
        async with http.post(url + CHAT, json=body, **options) as response:
            return await read_answer(body, response)
    except aiohttp.ClientError as error:
        return Answer(body, None, "", error)


class SteadyLoad:
    """Clients that each send one new prompt after another, every third one not streamed."""

    def __init__(self, http, url, clients=4, **shape):
        self.answers = []
        self._http, self._url, self._clients, self._shape = http, url, clients, shape
        self._seeds = count()
        self._stopped = False

    async def __aenter__(self):
        self._running = asyncio.gather(*(self._client() for _ in range(self._clients)))
        return self

    async def __aexit__(self, *_):
        self._stopped = True
        await self._running

    @property
    def failures(self):
        return [
            answer._replace(body=answer.body["stream"]) for answer in self.answers if answer.error
        ]

    async def served(self, requests=10, by=None):
        """Waits for that many more whole answers, from one worker if it is named."""
        start = len(self.answers)

        def enough():
            fresh = self.answers[start:]
            return sum(not a.error and by in (None, a.worker) for a in fresh) >= requests

        await until(enough, f"{requests} more answers from {by or 'any worker'}", timeout=60)

    async def _client(self):
        while not self._stopped:
            seed = next(self._seeds)
            body = chat_body(f"{self._url} {seed}", stream=bool(seed % 3), **self._shape)
            self.answers.append(await chat(self._http, self._url, body))
            await asyncio.sleep(0.01)
