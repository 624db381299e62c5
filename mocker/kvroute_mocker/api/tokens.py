"""The routes that generate no text: embeddings, tokenizing and rendering."""

import base64
import math
import random
from array import array

import msgspec
from aiohttp import web

from kvroute_mocker.api.call import CHAT, COMPLETIONS, EMBEDDINGS, parse_call, read_body
from kvroute_mocker.api.replies import json_response
from kvroute_mocker.api.runner import Runner
from kvroute_mocker.errors import convert

EMBEDDING_DIMENSIONS = 64


class _Ids(msgspec.Struct):
    tokens: list[int]


class Tokens:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._dialect = runner.dialect

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(EMBEDDINGS, self._embed),
            *(web.post(path, self._tokenize) for path in self._dialect.tokenize_paths),
            *(
                web.post(path.replace("/tokenize", "/detokenize"), self._detokenize)
                for path in self._dialect.tokenize_paths
            ),
            *(web.post(path, self._render) for path in self._dialect.render_paths),
        ]

    async def _embed(self, http: web.Request) -> web.Response:
        call = await self._dialect.read_call(http, EMBEDDINGS)
        async with self._runner.run(call) as generation:
            await generation.until(lambda: generation.finished)
        entries = []
        for choice in generation.choices:
            vector = _unit_vector(choice.tokens, call.options.dimensions or EMBEDDING_DIMENSIONS)
            packed = call.options.encoding_format == "base64"
            embedding = base64.b64encode(vector).decode() if packed else vector.tolist()
            entries.append({"index": choice.index, "object": "embedding", "embedding": embedding})
        tokens = generation.prompt_tokens
        return json_response(
            {
                "id": f"embd-{call.id}",
                "object": "list",
                "created": call.created,
                "model": call.options.model or self._dialect.config.model,
                "data": entries,
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            }
        )

    async def _tokenize(self, http: web.Request) -> web.Response:
        body = await read_body(http)
        call = parse_call(http, CHAT if "messages" in body else COMPLETIONS, body)
        self._dialect.adapter(call)
        token_ids = _unpack((await self._runner.tokenize(call))[0])
        max_model_len = self._dialect.config.context_tokens
        return json_response(
            {"count": len(token_ids), "max_model_len": max_model_len, "tokens": token_ids}
        )

    async def _detokenize(self, http: web.Request) -> web.Response:
        text = self._runner.detokenize(convert(await read_body(http), _Ids).tokens)
        return json_response({self._dialect.detokenized_field: text})

    async def _render(self, http: web.Request) -> web.Response:
        call = await self._dialect.read_call(http, http.path.removesuffix("/render"))
        self._dialect.adapter(call)
        shared = {
            "request_id": call.id,
            "model": call.options.model or self._dialect.config.model,
            "cache_salt": call.options.cache_salt,
        }
        prompts = await self._runner.tokenize(call)
        rendered = [{**shared, "token_ids": _unpack(prompt)} for prompt in prompts]
        return json_response(rendered if call.path == COMPLETIONS else rendered[0])


def _unpack(tokens: bytes) -> list[int]:
    return memoryview(tokens).cast("I").tolist()


def _unit_vector(seed: bytes, dimensions: int) -> "array[float]":
    draws = random.Random(seed)
    values = [draws.gauss() for _ in range(dimensions)]
    norm = math.hypot(*values)
    return array("f", (value / norm for value in values))
