"""Reads one streamed answer: when its tokens came, and what the engine says it reused."""

from collections.abc import Callable
from typing import Any

import msgspec

from kvroute_bench.traces.users import RETRY_S

MAX_EVENT_BYTES = 2**24
_MAX_REASON_CHARACTERS = 200


class RequestFailed(Exception):
    """The message says why, in words that like failures share."""

    def __init__(self, reason: str, retry_after_s: float | None = None) -> None:
        super().__init__(reason)
        # None if another try would fail too.
        self.retry_after_s = retry_after_s


class _Delta(msgspec.Struct):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_token(self) -> bool:
        return bool(self.text or (self.delta and any(msgspec.structs.astuple(self.delta))))


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


def error_text(body: bytes) -> str:
    """The message of an OpenAI error, or else the body, made safe for one line of a terminal."""
    try:
        message = msgspec.json.decode(body)
        for key in ("error", "message"):
            message = message.get(key, message) if isinstance(message, dict) else message
    except (ValueError, msgspec.DecodeError, RecursionError):
        message = body.decode(errors="replace")
    shown = str(message)[:_MAX_REASON_CHARACTERS]
    return "".join(each if each.isprintable() else " " for each in shown).strip()


class StreamReader:
    def __init__(self, on_token_gap: Callable[[float], None]) -> None:
        self.prompt_tokens = 0
        self.cached_tokens: int | None = None
        self._on_token_gap = on_token_gap
        # When the first token came.
        self.started_at: float | None = None
        self._last_token_at: float | None = None
        self._finished_at: float | None = None
        self._partial_line = b""

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if len(self._partial_line) > MAX_EVENT_BYTES:
            raise RequestFailed(f"an event is over {MAX_EVENT_BYTES:,} bytes")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                self._on_event(payload, now)

    def first_token_at(self) -> float:
        """Call at the stream's end. An empty answer counts from when it finished."""
        if self._finished_at is None:
            raise RequestFailed("the stream ended before the answer did", RETRY_S)
        return self._finished_at if self.started_at is None else self.started_at

    def _on_event(self, payload: bytes, now: float) -> None:
        try:
            event = _decode_event(payload)
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise RequestFailed("an event is not in OpenAI's format") from None
        if event.error:
            raise RequestFailed(f"error in the stream: {error_text(payload)}", RETRY_S)
        if event.usage:
            self.prompt_tokens = event.usage.prompt_tokens
            if details := event.usage.prompt_tokens_details:
                self.cached_tokens = details.cached_tokens
        for choice in event.choices or ():
            if choice.finish_reason:
                self._finished_at = now
            if choice.index or not choice.has_token:
                continue
            if self._last_token_at is None:
                self.started_at = now
            else:
                self._on_token_gap(now - self._last_token_at)
            self._last_token_at = now
