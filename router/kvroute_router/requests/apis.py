"""What the router itself says in each API: its errors, and signs of life in a stream."""

import secrets
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from kvroute_common.wire import MALFORMED
from kvroute_router.base.errors import ApiError
from kvroute_router.prompts.request import MESSAGES, RESPONSES
from kvroute_router.requests import sse

_COMMENT = b": waiting\n\n"
_PING = sse.event(b'{"type":"ping"}', b"ping")
_MAX_MESSAGE_CHARS = 2000
_encode = msgspec.json.encode


class StreamState(NamedTuple):
    """What the client has of a stream. Signs of life are no part of it."""

    events: int = 0
    response_id: str | None = None
    model: str | None = None


class Api:
    """OpenAI's chats and completions, whose errors the routes with no API of their own share."""

    def error_body(self, error: ApiError) -> bytes:
        return error.body

    def engine_error_body(self, status: int, body: bytes) -> bytes:
        """An engine's error, which is `body` itself if clients of this API can read that."""
        return body

    def error_events(self, error: ApiError, stream: StreamState) -> bytes:
        """Ends a broken stream. No end marker follows, so nothing looks complete."""
        return sse.event(error.body)

    def after_engine_error(self, error: ApiError, kind: str, stream: StreamState) -> bytes:
        """What a stream still lacks after the engine's own error event, of the type `kind`."""
        return b""

    def sign_of_life(self, headers: Mapping[str, str]) -> bytes:
        return _COMMENT


class Messages(Api):
    _TYPES = {  # noqa: RUF012
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        503: "overloaded_error",
        504: "timeout_error",
        529: "overloaded_error",
    }

    def error_body(self, error: ApiError) -> bytes:
        usual = "api_error" if error.status >= 500 else "invalid_request_error"
        fields = {**error.fields, "type": self._TYPES.get(error.status, usual)}
        return _encode({"type": "error", "error": fields})

    def engine_error_body(self, status: int, body: bytes) -> bytes:
        match _decode(body):
            case {"type": "error", "error": {"type": str(kind), "message": str()}} if (
                kind in self._TYPES.values() or kind in ("api_error", "invalid_request_error")
            ):
                return body
        return self.error_body(engine_error(status, body))

    def error_events(self, error: ApiError, stream: StreamState) -> bytes:
        if error.status == 429:
            # Inside a stream, this is the type that clients take as a reason to try again.
            error = ApiError(529, error.code, error.message)
        return sse.event(self.error_body(error), b"error")

    def after_engine_error(self, error: ApiError, kind: str, stream: StreamState) -> bytes:
        return b"" if kind == "error" else self.error_events(error, stream)

    def sign_of_life(self, headers: Mapping[str, str]) -> bytes:
        return _PING


class Responses(Api):
    def error_events(self, error: ApiError, stream: StreamState) -> bytes:
        opening = b""
        if not stream.events:
            stream = stream._replace(events=1, response_id=f"resp_{secrets.token_hex(16)}")
            opening = _response_event("created", stream._replace(events=0), "in_progress", None)
        # OpenAI's clients raise only on an event that has an "error" field.
        flat = {**error.fields, "type": "error", "param": None, "sequence_number": stream.events}
        raising = sse.event(_encode({**flat, "error": error.fields}), b"error")
        later = stream._replace(events=stream.events + 1)
        return opening + raising + self.after_engine_error(error, "error", later)

    def after_engine_error(self, error: ApiError, kind: str, stream: StreamState) -> bytes:
        if kind == "response.failed":
            return b""
        # Codex goes by the code: it gives up on a prompt, and reads a delay from the message.
        code, message = "server_error", error.message
        if seconds := error.headers.get("retry-after"):
            code, message = "rate_limit_exceeded", f"{message} Please try again in {seconds}s."
        elif error.status < 500 and error.status != 429:
            code = "invalid_prompt"
        return _response_event("failed", stream, "failed", {"code": code, "message": message})

    def sign_of_life(self, headers: Mapping[str, str]) -> bytes:
        # Codex counts only events. OpenAI's SDKs, which send this header, count any byte, and
        # their stream helpers raise on an event that comes before `response.created`.
        return _COMMENT if "x-stainless-lang" in headers else _PING


_OPENAI, _MESSAGES, _RESPONSES = Api(), Messages(), Responses()


def api_of(path: str) -> Api:
    if path.startswith(MESSAGES):
        return _MESSAGES
    return _RESPONSES if path.startswith(RESPONSES) else _OPENAI


def engine_error(status: int, body: bytes, headers: dict[str, str] | None = None) -> ApiError:
    """An engine's error in the router's terms, with its message if it has one."""
    match _decode(body):
        case (
            {"error": {"message": str(message)}}
            | {"response": {"error": {"message": str(message)}}}
            | {"error": str(message)}
            | {"message": str(message)}
            | {"detail": str(message)}
        ):
            pass
        case _:
            message = "The engine failed the request."
    code = "engine_failed" if status >= 500 else "engine_refused"
    return ApiError(status, code, message[:_MAX_MESSAGE_CHARS], headers)


def _decode(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except MALFORMED:
        return None


def _response_event(
    name: str, stream: StreamState, status: str, error: dict[str, str] | None
) -> bytes:
    response = {
        "id": stream.response_id or f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": stream.model or "",
        "status": status,
        "error": error,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }
    fields = {"type": f"response.{name}", "sequence_number": stream.events, "response": response}
    return sse.event(_encode(fields), b"response.%b" % name.encode())
