"""Anthropic's Messages API."""

import json
from collections.abc import AsyncIterator

from aiohttp import web

from kvroute_common.hashing import TOKEN_BYTES
from kvroute_mocker.api.call import MESSAGES, Call
from kvroute_mocker.api.replies import json_response, named_events, stream_response
from kvroute_mocker.api.runner import Runner
from kvroute_mocker.errors import ApiError, Json, invalid
from kvroute_mocker.generation import Generation


class Messages:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def routes(self) -> list[web.RouteDef]:
        return [web.post(MESSAGES, self._create), web.post(f"{MESSAGES}/count_tokens", self._count)]

    async def _count(self, http: web.Request) -> web.Response:
        try:
            call = await self._runner.dialect.read_call(http, MESSAGES)
            self._runner.dialect.adapter(call)
            (prompt,) = await self._runner.tokenize(call)
        except ApiError as error:
            return json_response(_error(error), error.status)
        return json_response({"input_tokens": len(prompt) // TOKEN_BYTES})

    async def _create(self, http: web.Request) -> web.StreamResponse:
        try:
            call = await self._runner.dialect.read_call(http, MESSAGES)
            if call.options.max_tokens is None:
                raise invalid("Field required", "body.max_tokens")
            async with self._runner.run(call) as generation:
                if call.options.stream:
                    writes = self._stream(call, generation)
                    return await stream_response(http, writes, lambda e: named_events([_error(e)]))
                await generation.until(lambda: generation.finished)
                return json_response(self._whole(call, generation))
        except ApiError as error:
            return json_response(_error(error), error.status)

    def _head(self, call: Call, generation: Generation, output_tokens: int) -> Json:
        cached_tokens = self._runner.dialect.cached_tokens(generation)
        created_tokens = generation.newly_cached_tokens(cached_tokens)
        return {
            "id": f"msg_{call.id}",
            "type": "message",
            "role": "assistant",
            "model": call.options.model or self._runner.dialect.config.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                # This API leaves what it read from the cache, or wrote to it, out of the input.
                "input_tokens": generation.prompt_tokens - cached_tokens - created_tokens,
                "cache_creation_input_tokens": created_tokens,
                "cache_read_input_tokens": cached_tokens,
                "output_tokens": output_tokens,
            },
        }

    def _whole(self, call: Call, generation: Generation) -> Json:
        choice = generation.choices[0]
        block = _empty_block(call)
        if not call.tool:
            block["text"] = choice.text
        elif choice.answer.finish_reason != "length":
            block["input"] = json.loads(choice.text)
        body = self._head(call, generation, generation.output_tokens)
        body |= {"content": [block], **_ending(call, generation)}
        self._runner.dialect.finish_body(call, generation, body)
        return body

    async def _stream(self, call: Call, generation: Generation) -> AsyncIterator[bytes]:
        kind, field = ("input_json_delta", "partial_json") if call.tool else ("text_delta", "text")
        await generation.until(lambda: generation.choices[0].request.generated > 0)
        events: list[Json] = [
            {"type": "message_start", "message": self._head(call, generation, 0)},
            {"type": "content_block_start", "index": 0, "content_block": _empty_block(call)},
        ]
        async for tokens in generation.new_tokens():
            for choice, position in tokens:
                delta = {"type": kind, field: choice.answer.pieces[position]}
                events.append({"type": "content_block_delta", "index": 0, "delta": delta})
            yield named_events(events)
            events = []
        usage = self._head(call, generation, generation.output_tokens)["usage"]
        yield named_events(
            [
                {"type": "content_block_stop", "index": 0},
                {"type": "message_delta", "delta": _ending(call, generation), "usage": usage},
                {"type": "message_stop"},
            ]
        )


def _empty_block(call: Call) -> Json:
    if call.tool:
        return {"type": "tool_use", "id": f"toolu_{call.id}", "name": call.tool.name, "input": {}}
    return {"type": "text", "text": ""}


def _ending(call: Call, generation: Generation) -> Json:
    answer = generation.choices[0].answer
    if answer.finish_reason == "length":
        reason = "max_tokens"
    elif answer.stop_string:
        reason = "stop_sequence"
    else:
        reason = "tool_use" if call.tool else "end_turn"
    return {"stop_reason": reason, "stop_sequence": answer.stop_string}


def _error(error: ApiError) -> Json:
    return {"type": "error", "error": {"type": error.kind, "message": error.message}}
