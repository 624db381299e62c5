"""Scores, rankings, classes and transcripts. The work is real; what it finds is made up."""

from collections.abc import AsyncIterator
from typing import Any
from zlib import crc32

from aiohttp import web

from kvroute_mocker.api.call import COMPLETIONS, EMBEDDINGS, Call, parse_call, read_body
from kvroute_mocker.api.replies import DONE, data, json_response, stream_response
from kvroute_mocker.api.runner import Runner
from kvroute_mocker.errors import Json, invalid

TRANSCRIPT_TOKENS = 8
# Sixteen-bit samples at 16 kHz.
AUDIO_BYTES_PER_SECOND = 32_000
_PAIR_FIELDS = (
    *(("query", "documents"), ("query", "items"), ("queries", "documents")),
    *(("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")),
)


class Scores:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def routes(self) -> list[web.RouteDef]:
        answers = {
            "scores": self._score,
            "score rows": self._score_rows,
            "ranking": self._rerank,
            "bare ranking": self._rerank_bare,
            "classes": self._classify,
            "transcript": self._transcribe,
        }
        paths = self._runner.dialect.score_paths
        return [web.post(path, answers[shape]) for path, shape in paths.items()]

    async def _score(self, http: web.Request) -> web.Response:
        _, scores, head = await self._run_pairs(http)
        entries = [{"index": i, "object": "score", "score": s} for i, s in enumerate(scores)]
        return json_response({**head, "object": "list", "data": entries})

    async def _score_rows(self, http: web.Request) -> web.Response:
        _, scores, head = await self._run_pairs(http)
        return json_response({**head, "object": "scoring", "scores": [[s] for s in scores]})

    async def _rerank(self, http: web.Request) -> web.Response:
        ranking, head = await self._rank(http)
        results = [
            {"index": i, "document": {"text": text}, "relevance_score": score}
            for score, i, text in ranking
        ]
        return json_response({**head, "results": results})

    async def _rerank_bare(self, http: web.Request) -> web.Response:
        ranking, _ = await self._rank(http)
        return json_response([{"score": s, "index": i, "document": t} for s, i, t in ranking])

    async def _classify(self, http: web.Request) -> web.Response:
        body = await read_body(http)
        scores, head = await self._run(http, body, _texts(body, "input"))
        entries = [
            {"index": i, "label": f"LABEL_{round(s)}", "probs": [1 - s, s], "num_classes": 2}
            for i, s in enumerate(scores)
        ]
        return json_response({**head, "object": "list", "data": entries})

    async def _transcribe(self, http: web.Request) -> web.StreamResponse:
        form = await http.post()
        if not isinstance(file := form.get("file"), web.FileField):
            raise invalid("Field required", "body.file")
        sound = file.file.read()
        asked = {"prompt": f"audio {crc32(sound)}", "max_tokens": TRANSCRIPT_TOKENS}
        call = parse_call(http, COMPLETIONS, {**asked, "model": form.get("model")})
        async with self._runner.run(call) as generation:
            await generation.until(lambda: generation.finished)
        choice = generation.choices[0]

        async def chunks() -> AsyncIterator[bytes]:
            head = {**self._head(call), "object": "transcription.chunk"}
            for piece in choice.answer.pieces:
                yield data({**head, "choices": [{"delta": {"content": piece}}]})
            yield data({**head, "choices": [{"delta": {}, "finish_reason": "stop"}]}) + DONE

        if form.get("stream") == "true":
            return await stream_response(http, chunks(), lambda e: data({"error": e.fields()}))
        usage = {"type": "duration", "seconds": len(sound) // AUDIO_BYTES_PER_SECOND + 1}
        return json_response({"text": choice.text, "usage": usage})

    async def _rank(self, http: web.Request) -> tuple[list[tuple[float, int, str]], Json]:
        texts, scores, head = await self._run_pairs(http)
        ranking = sorted(zip(scores, range(len(texts)), texts, strict=True), reverse=True)
        top_n = (await read_body(http)).get("top_n")
        return ranking[: top_n if isinstance(top_n, int) and top_n > 0 else None], head

    async def _run_pairs(self, http: web.Request) -> tuple[list[str], list[float], Json]:
        body = await read_body(http)
        names = next((n for n in _PAIR_FIELDS if body.keys() >= set(n)), _PAIR_FIELDS[0])
        queries, texts = (_texts(body, name) for name in names)
        if len(queries) not in (1, len(texts)):
            raise invalid("Input lengths must be either 1:1, 1:N or N:N", f"body.{names[0]}")
        pairs = [f"{queries[i % len(queries)]}\n{text}" for i, text in enumerate(texts)]
        return texts, *await self._run(http, body, pairs)

    async def _run(
        self, http: web.Request, body: Json, texts: list[str]
    ) -> tuple[list[float], Json]:
        call = parse_call(http, EMBEDDINGS, {"model": body.get("model"), "input": texts})
        async with self._runner.run(call) as generation:
            await generation.until(lambda: generation.finished)
        tokens = generation.prompt_tokens
        head = {**self._head(call), "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return [crc32(text.encode()) / 2**32 for text in texts], head

    def _head(self, call: Call) -> Json:
        model = call.options.model or self._runner.dialect.config.model
        return {"id": call.id, "created": call.created, "model": model}


def _texts(body: Json, name: str) -> list[str]:
    given: Any = body.get(name)
    texts = given if isinstance(given, list) else [given]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise invalid("Input should be a string or a list of strings", f"body.{name}")
    return texts
