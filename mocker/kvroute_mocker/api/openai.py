"""Chat completions and completions."""

from collections.abc import AsyncIterator

from aiohttp import web

from kvroute_mocker.api.call import CHAT, COMPLETIONS, Call, StreamOptions
from kvroute_mocker.api.replies import DONE, data, json_response, stream_response
from kvroute_mocker.api.runner import Runner
from kvroute_mocker.dialects.base import Dialect, LateError
from kvroute_mocker.errors import ApiError, Json
from kvroute_mocker.generation import Choice, Generation


def routes(runner: Runner) -> list[web.RouteDef]:
    dialect = runner.dialect

    def error_event(error: ApiError) -> bytes:
        return data({"error": error.fields()}) + DONE

    async def handle(http: web.Request) -> web.StreamResponse:
        call = await dialect.read_call(http, http.path)
        try:
            async with runner.run(call) as generation:
                reply = (_Chat if call.path == CHAT else _Completion)(dialect, call, generation)
                if call.options.stream:
                    return await stream_response(http, reply.stream(), error_event)
                await generation.until(lambda: generation.finished)
                return json_response(reply.whole())
        except LateError as error:
            if not call.options.stream:
                raise
            return web.Response(
                body=error_event(error), content_type="text/event-stream", charset="utf-8"
            )

    return [web.post(CHAT, handle), web.post(COMPLETIONS, handle)]


class _Reply:
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, dialect: Dialect, call: Call, generation: Generation) -> None:
        self.dialect = dialect
        self.call = call
        self.generation = generation
        self.with_ids = dialect.returns_token_ids(call)
        self.nulls = dialect.null_fields[call.path]
        self.head: Json = {
            "id": f"{self.id_prefix}-{call.id}",
            "object": self.chunk_object if call.options.stream else self.whole_object,
            "created": call.created,
            "model": call.options.model or dialect.config.model,
        }

    def whole_content(self, choice: Choice) -> Json:
        raise NotImplementedError

    def piece_content(self, choice: Choice, position: int) -> Json:
        raise NotImplementedError

    def opening_chunks(self) -> list[Json]:
        return []

    def finish_reason(self, choice: Choice) -> str:
        return choice.answer.finish_reason

    def whole(self) -> Json:
        choices = [
            {
                "index": choice.index,
                "logprobs": None,
                **self.nulls.choice,
                **self.whole_content(choice),
                **self._ending(choice),
                **({"token_ids": choice.answer.token_ids} if self.with_ids else {}),
            }
            for choice in self.generation.choices
        ]
        body = {**self.head, "choices": choices, "usage": self._usage(), **self.nulls.whole}
        if self.with_ids and self.call.path == CHAT:
            body["prompt_token_ids"] = self.generation.choices[0].prompt_token_ids
        self.dialect.finish_body(self.call, self.generation, body)
        return body

    async def stream(self) -> AsyncIterator[bytes]:
        options = self.call.options.stream_options or StreamOptions()
        running_usage = options.include_usage and options.continuous_usage_stats
        left = self.generation.output_tokens
        # As in the engines, even the role waits for the first token.
        chunks = self.opening_chunks()
        if running_usage:
            for chunk in chunks:
                chunk["usage"] = self._counts(0) | self.nulls.running_usage
        async for tokens in self.generation.new_tokens():
            for choice, position in tokens:
                chunks.append(self._chunk(choice, position))
                if running_usage:
                    chunks[-1]["usage"] = self._counts(position + 1) | self.nulls.running_usage
                elif not options.include_usage and position + 1 == choice.request.output_tokens:
                    chunks[-1] |= self.dialect.signature
            left -= len(tokens)
            if options.include_usage and not left:
                usage = {"choices": [], "usage": self._usage()}
                chunks.append(self.head | usage | self.dialect.signature)
            yield b"".join(map(data, chunks)) + (b"" if left else DONE)
            chunks = []

    def _chunk(self, choice: Choice, position: int) -> Json:
        entry = {
            "index": choice.index,
            "logprobs": None,
            "finish_reason": None,
            **self.nulls.chunk_choice,
            **self.piece_content(choice, position),
        }
        if self.with_ids:
            entry["token_ids"] = [choice.answer.token_ids[position]]
        if position + 1 == choice.request.output_tokens:
            entry.update(self._ending(choice))
        return {**self.head, "choices": [entry]}

    def _ending(self, choice: Choice) -> Json:
        return {
            "finish_reason": self.finish_reason(choice),
            self.dialect.stop_string_field: choice.answer.stop_string,
        }

    def _counts(self, output_tokens: int) -> Json:
        return {
            "prompt_tokens": self.generation.prompt_tokens,
            "total_tokens": self.generation.prompt_tokens + output_tokens,
            "completion_tokens": output_tokens,
        }

    def _usage(self) -> Json:
        details = self.dialect.prompt_details(self.call, self.generation)
        return {**self._counts(self.generation.output_tokens), "prompt_tokens_details": details}


class _Completion(_Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def whole_content(self, choice: Choice) -> Json:
        ids = {"prompt_token_ids": choice.prompt_token_ids} if self.with_ids else {}
        return {"text": choice.text, **ids}

    def piece_content(self, choice: Choice, position: int) -> Json:
        if self.with_ids and position == 0:
            return {"text": choice.answer.pieces[0], "prompt_token_ids": choice.prompt_token_ids}
        return {"text": choice.answer.pieces[position]}


class _Chat(_Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole_content(self, choice: Choice) -> Json:
        message = {"role": "assistant", "content": choice.text, **self.nulls.message}
        if self.call.tool:
            message |= {"content": "", "tool_calls": [self._tool_call(choice, choice.text)]}
        return {"message": message}

    def piece_content(self, choice: Choice, position: int) -> Json:
        piece = choice.answer.pieces[position]
        if not self.call.tool:
            return {"delta": {"content": piece}}
        call = {"function": {"arguments": piece}} if position else self._tool_call(choice, piece)
        return {"delta": {"tool_calls": [{"index": 0, **call}]}}

    def opening_chunks(self) -> list[Json]:
        entry = {
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        return [
            {
                **self.head,
                "choices": [{"index": choice.index, **entry}],
                **self.nulls.opening_chunk,
                **({"prompt_token_ids": choice.prompt_token_ids} if self.with_ids else {}),
            }
            for choice in self.generation.choices
        ]

    def finish_reason(self, choice: Choice) -> str:
        # OpenAI's API says "stop" when the client named the tool.
        chose_tool = self.call.options.tool_choice == "required"
        reason = choice.answer.finish_reason
        return "tool_calls" if chose_tool and reason == "stop" else reason

    def _tool_call(self, choice: Choice, arguments: str) -> Json:
        assert self.call.tool
        return {
            "id": f"chatcmpl-tool-{self.call.id}-{choice.index}",
            "type": "function",
            "function": {"name": self.call.tool.name, "arguments": arguments},
        }
