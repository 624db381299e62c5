"""The two ways in which a request goes wrong: the router refuses it, or an engine fails it."""

from typing import Self

import msgspec

from kvroute_router.base.faults import Fault, fault_of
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
    fault = Fault.CRASHED

    def for_client(self) -> ApiError:
        return ApiError(self.status, self.code, f"The engine {self}.")


class EngineUnreachable(EngineFailure):
    code = "engine_unreachable"
    fault = Fault.UNREACHABLE


class EngineLocked(EngineFailure):
    fault = Fault.LOCKED


class EngineGarbled(EngineFailure):
    fault = Fault.GARBLED


class EngineTimeout(EngineFailure):
    status = 504
    code = "engine_timeout"
    fault = Fault.STALLED


class EngineError(EngineFailure):
    """The engine answered with an error. The client gets it unless a retry does better."""

    def __init__(self, status: int, header_lines: bytes, body: bytes) -> None:
        super().__init__(f"answered with status {status}")
        self.status = status
        self.header_lines = header_lines
        self.body = body
        self.fault = fault_of(status, body)
