"""OpenAI's Responses API. A stored response lives in this engine alone."""

from collections import OrderedDict
from collections.abc import AsyncIterator
from itertools import count
from typing import NamedTuple

import msgspec
from aiohttp import web

from kvroute_mocker.api.call import RESPONSES, Call
from kvroute_mocker.api.replies import json_response, named_events, stream_response
from kvroute_mocker.api.runner import Runner
from kvroute_mocker.errors import ApiError, Json, convert
from kvroute_mocker.generation import Generation

MAX_STORED_BYTES = 64 * 2**20


class _Stored(NamedTuple):
    response: bytes
    conversation: bytes


class Responses:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._stored: OrderedDict[str, _Stored] = OrderedDict()
        self._stored_bytes = 0

    def routes(self) -> list[web.RouteDef]:
        return [web.post(RESPONSES, self._create), web.get(RESPONSES + "/{id}", self._retrieve)]

    async def _retrieve(self, http: web.Request) -> web.Response:
        return json_response(msgspec.Raw(self._find(http.match_info["id"]).response))

    async def _create(self, http: web.Request) -> web.StreamResponse:
        call = await self._runner.dialect.read_call(http, RESPONSES)
        if previous := call.options.previous_response_id:
            earlier = msgspec.json.decode(self._find(previous).conversation)
            call.body["input"] = earlier + _input_items(call)
            del call.body["previous_response_id"]
        async with self._runner.run(call) as generation:
            if call.options.stream:
                return await stream_response(http, self._stream(call, generation), _error_event)
            await generation.until(lambda: generation.finished)
            return json_response(self._finish(call, generation))

    def _find(self, response_id: str) -> _Stored:
        if response_id not in self._stored:
            message = f"Response with id '{response_id}' not found."
            raise ApiError(404, message, "response_id", "invalid_request_error")
        return self._stored[response_id]

    def _head(self, call: Call) -> Json:
        return {
            "id": f"resp_{call.id}",
            "object": "response",
            "created_at": call.created,
            "model": call.options.model or self._runner.dialect.config.model,
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": call.options.tool_choice or "auto",
            "tools": call.options.tools or [],
            "previous_response_id": call.options.previous_response_id,
            "max_output_tokens": call.options.max_output_tokens,
            "incomplete_details": None,
            "usage": None,
        }

    def _finish(self, call: Call, generation: Generation) -> Json:
        choice = generation.choices[0]
        cached_tokens = self._runner.dialect.cached_tokens(generation)
        cut_short = choice.answer.finish_reason == "length"
        response: Json = self._head(call) | {
            "status": "incomplete" if cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": [_output_item(call, choice.text, "completed")],
            "usage": {
                "input_tokens": generation.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": cached_tokens,
                    "cache_write_tokens": generation.newly_cached_tokens(cached_tokens),
                },
                "output_tokens": generation.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": generation.prompt_tokens + generation.output_tokens,
            },
        }
        self._runner.dialect.finish_body(call, generation, response)
        if call.options.store:
            conversation = _input_items(call) + response["output"]
            self._store(
                response["id"], _Stored(*map(msgspec.json.encode, (response, conversation)))
            )
        return response

    def _store(self, response_id: str, stored: _Stored) -> None:
        self._stored[response_id] = stored
        self._stored_bytes += sum(map(len, stored))
        while self._stored_bytes > MAX_STORED_BYTES:
            self._stored_bytes -= sum(map(len, self._stored.popitem(last=False)[1]))

    async def _stream(self, call: Call, generation: Generation) -> AsyncIterator[bytes]:
        numbers = count()

        def write(*events: tuple[str, Json]) -> bytes:
            return named_events(
                {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}
                for kind, fields in events
            )

        head, item = self._head(call), _output_item(call, "", "in_progress")
        place: Json = {"item_id": item["id"], "output_index": 0}
        yield write(("created", {"response": head}), ("in_progress", {"response": head}))
        if call.tool:
            kind, text_field = "function_call_arguments", "arguments"
            events = [("output_item.added", {"output_index": 0, "item": item})]
        else:
            kind, text_field = "output_text", "text"
            place |= {"content_index": 0, "logprobs": []}
            events = [
                ("output_item.added", {"output_index": 0, "item": item | {"content": []}}),
                ("content_part.added", {**place, "part": item["content"][0]}),
            ]
        async for tokens in generation.new_tokens():
            for choice, position in tokens:
                events.append((f"{kind}.delta", {**place, "delta": choice.answer.pieces[position]}))
            yield write(*events)
            events = []
        response = self._finish(call, generation)
        item = response["output"][0]
        events.append((f"{kind}.done", {**place, text_field: generation.choices[0].text}))
        if not call.tool:
            events.append(("content_part.done", {**place, "part": item["content"][0]}))
        events.append(("output_item.done", {"output_index": 0, "item": item}))
        yield write(*events, ("completed", {"response": response}))


def _input_items(call: Call) -> list[Json]:
    given = call.body["input"]
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return convert(given, list[Json])


def _output_item(call: Call, text: str, status: str) -> Json:
    if call.tool:
        return {
            "type": "function_call",
            "id": f"fc_{call.id}",
            "call_id": f"call_{call.id}",
            "name": call.tool.name,
            "arguments": text,
            "status": status,
        }
    return {
        "type": "message",
        "id": f"msg_{call.id}",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text, "annotations": []}],
        "status": status,
    }


def _error_event(error: ApiError) -> bytes:
    return named_events([{"type": "error", "error": error.fields()}])
