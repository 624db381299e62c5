"""The few facts that the router reads from a reply or an event, in any of the APIs it serves."""

from typing import Any, NamedTuple

import msgspec

from kvroute_common.wire import MALFORMED
from kvroute_router.base.errors import ApiError
from kvroute_router.requests import sse

DONE = b"[DONE]"
_LAST_TYPES = ("response.completed", "response.incomplete", "message_stop", "done")
_ERROR_TYPES = ("response.failed", "error")


class TokenCounts(NamedTuple):
    prompt: int | None = None
    cached: int | None = None
    output: int | None = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    def update(self, known: TokenCounts) -> TokenCounts:
        """The Messages API spreads its counts over two events."""
        details = self.prompt_tokens_details or self.input_tokens_details
        cached = details.cached_tokens if details else self.cache_read_input_tokens
        prompt, output = self.prompt_tokens, self.completion_tokens
        if self.input_tokens is not None:
            # Its input_tokens leave out what was read from the cache or written to it.
            aside = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
            prompt = self.input_tokens + aside
        if output is None:
            output = self.output_tokens
        return TokenCounts(
            prompt or known.prompt,
            known.cached if cached is None else cached,
            output or known.output,
        )


class Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def has_output(self) -> bool:
        if self.delta:
            return any(value for name, value in self.delta.items() if name != "role")
        return bool(self.text)


class _Envelope(msgspec.Struct, gc=False):
    id: str | None = None
    usage: Usage | None = None


class Event(msgspec.Struct, gc=False):
    """An event of a stream, or a whole reply."""

    id: str | None = None
    type: str = ""
    choices: tuple[Choice, ...] | None = None
    usage: Usage | None = None
    error: Any = None
    response: _Envelope | None = None
    message: _Envelope | str | None = None

    @property
    def has_output(self) -> bool:
        if self.choices:
            return any(choice.has_output for choice in self.choices)
        return self.type.endswith(".delta") or self.type == "content_block_delta"

    @property
    def is_last(self) -> bool:
        return self.type in _LAST_TYPES

    @property
    def is_error(self) -> bool:
        return bool(self.error) or self.type in _ERROR_TYPES

    @property
    def is_client_error(self) -> bool:
        """Engines report some bad requests in a stream that began with status 200."""
        code = self.error.get("code") if isinstance(self.error, dict) else None
        return isinstance(code, int) and 400 <= code < 500

    @property
    def finishes_choice(self) -> bool:
        return any(choice.finish_reason for choice in self.choices or ())

    def update(self, known: TokenCounts) -> TokenCounts:
        inner = self.response or self.message
        usage = inner.usage if isinstance(inner, _Envelope) else self.usage
        return usage.update(known) if usage else known


_decode = msgspec.json.Decoder(Event).decode
_DONE_EVENT = Event(type="done")


def read(payload: bytes) -> Event:
    """What cannot be read is an event that says nothing: it still goes to the client."""
    if payload == DONE:
        return _DONE_EVENT
    try:
        return _decode(payload)
    except MALFORMED:
        return Event()


def error_event(path: str, error: ApiError, sequence_number: int) -> bytes:
    """The event that ends a broken stream. No end marker follows, so nothing looks complete."""
    if path == "/v1/messages":
        fields = {"type": "error", "error": {**error.fields, "type": "api_error"}}
        return sse.event(msgspec.json.encode(fields), b"error")
    if path.startswith("/v1/responses"):
        # OpenAI's client raises only on an event that has an "error" field.
        flat = {**error.fields, "type": "error", "param": None, "sequence_number": sequence_number}
        return sse.event(msgspec.json.encode({**flat, "error": error.fields}), b"error")
    return sse.event(error.body)
