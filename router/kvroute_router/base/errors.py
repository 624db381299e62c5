"""The two ways in which a request goes wrong: the router refuses it, or an engine fails it."""

from typing import Self

import msgspec

from kvroute_router.base.refusals import Refusal

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An answer that the router makes itself, in OpenAI's shape."""

    def __init__(
        self, status: int, code: str, message: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.headers = headers or {}

    @classmethod
    def of(cls, refusal: Refusal) -> Self:
        seconds = refusal.retry_after_seconds
        headers = None if seconds is None else {"retry-after": str(seconds)}
        return cls(refusal.status, refusal.code, refusal.message, headers)

    @property
    def fields(self) -> dict[str, str]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"message": self.message, "type": _TYPES.get(self.status, usual), "code": self.code}

    @property
    def body(self) -> bytes:
        return msgspec.json.encode({"error": self.fields})


class EngineFailure(Exception):
    """The engine did not finish its reply. The message is fit for clients: it names no address."""

    status = 502
    code = "engine_failed"
    # Whether the engine may be overloaded rather than gone, so that retries could pile up.
    suggests_overload = False

    def for_client(self) -> ApiError:
        return ApiError(self.status, self.code, f"The engine {self}.")


class EngineUnreachable(EngineFailure):
    code = "engine_unreachable"


class EngineTimeout(EngineFailure):
    status = 504
    code = "engine_timeout"
    suggests_overload = True


class EngineError(EngineFailure):
    """The engine answered with a server error. The client gets it unless a retry does better."""

    suggests_overload = True

    def __init__(self, message: str, reply: tuple[int, bytes, bytes] | None = None) -> None:
        super().__init__(message)
        # Its status, header lines and body.
        self.reply = reply
