"""The few facts that the router reads from a reply or an event, in any of the APIs it serves."""

import re
from typing import Annotated, Any, NamedTuple

import msgspec

from kvroute_common.wire import MALFORMED

DONE = b"[DONE]"
_USAGE_BYTES = 8192
_last_usage = re.compile(rb'.*("usage":\s*\{(?:[^{}]|\{[^{}]*\})*\})', re.DOTALL).match
_LAST_TYPES = ("response.completed", "response.incomplete", "message_stop", "done")
_ERROR_TYPES = ("response.failed", "error")
# Engines send these before they have generated anything.
_OPENING_TYPES = ("", "ping", "keepalive", "message_start", "content_block_start")
_OPENING_ENDINGS = (".created", ".queued", ".in_progress", ".added")
_STATUS_BY_NAME = {
    **dict.fromkeys(("invalid_request_error", "invalid_prompt", "context_length_exceeded"), 400),
    **dict.fromkeys(("BadRequestError", "request_too_large"), 400),
    **dict.fromkeys(("not_found_error", "NotFoundError"), 404),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded"), 429),
    **dict.fromkeys(("overloaded_error", "server_is_overloaded"), 503),
}
# Larger counts are not true, and would overflow a histogram.
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class TokenCounts(NamedTuple):
    prompt: int | None = None
    cached: int | None = None
    output: int | None = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: _Count | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: _Count | None = None
    cache_creation_input_tokens: _Count | None = None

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

    @property
    def is_opening(self) -> bool:
        is_role = bool(self.delta and self.delta.get("role"))
        return is_role and not self.has_output and not self.finish_reason


class _Envelope(msgspec.Struct, gc=False):
    id: str | None = None
    usage: Usage | None = None
    error: Any = None
    background: bool | None = None


class Event(msgspec.Struct, gc=False):
    """An event of a stream, or a whole reply."""

    id: str | None = None
    type: str = ""
    choices: tuple[Choice, ...] | None = None
    usage: Usage | None = None
    error: Any = None
    # An error's own fields may stand at the top.
    object: Any = None
    code: Any = None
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
    def is_opening(self) -> bool:
        """Whether another worker could still begin the answer afresh."""
        if self.choices:
            return all(choice.is_opening for choice in self.choices)
        # A job in the background goes on without its stream, and its client needs the id.
        if self.response and self.response.background:
            return False
        return self.type in _OPENING_TYPES or self.type.endswith(_OPENING_ENDINGS)

    @property
    def is_error(self) -> bool:
        return bool(self.error) or self.type in _ERROR_TYPES or self.object == "error"

    @property
    def is_aborted(self) -> bool:
        return any(choice.finish_reason in ("abort", "error") for choice in self.choices or ())

    @property
    def error_status(self) -> int:
        """Engines report some errors in a stream that began with status 200."""
        error = self.error or (self.response and self.response.error)
        names = (error.get("code"), error.get("type")) if isinstance(error, dict) else ()
        for name in (*names, self.code):
            if isinstance(name, int) and 400 <= name < 600:
                return name
            if isinstance(name, str) and name in _STATUS_BY_NAME:
                return _STATUS_BY_NAME[name]
        return 500

    @property
    def finishes_choice(self) -> bool:
        return any(choice.finish_reason for choice in self.choices or ())

    def update(self, known: TokenCounts) -> TokenCounts:
        inner = self.response or self.message
        usage = inner.usage if isinstance(inner, _Envelope) else self.usage
        return usage.update(known) if usage else known


_decode = msgspec.json.Decoder(Event).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_DONE_EVENT = Event(type="done")


def read(payload: bytes) -> Event:
    """What cannot be read is an event that says nothing: it still goes to the client."""
    if payload == DONE:
        return _DONE_EVENT
    try:
        return _decode(payload)
    except MALFORMED:
        return Event()


def end_of(end: bytes, more: bytes) -> bytes:
    """Of a reply that is too long to hold, as much as `counts_at_end` needs."""
    return (end + more[-_USAGE_BYTES:])[-_USAGE_BYTES:]


def counts_at_end(end: bytes) -> TokenCounts:
    """From the last bytes of a whole reply."""
    found = _last_usage(end)
    return read(b"{%b}" % found[1]).update(TokenCounts()) if found else TokenCounts()


def is_reply(body: bytes) -> bool:
    """Whether a whole body is an answer in any of the APIs, and not a page or an empty shell."""
    try:
        return bool(_decode_fields(body).keys() - {"error", "detail", "message", "status"})
    except MALFORMED:
        return False
