"""An error for the client. Each dialect gives it its own shape."""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
Json = dict[str, Any]

_KINDS = {400: "BadRequestError", 404: "NotFoundError", 503: "ServiceUnavailableError"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, kind: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.kind = kind or _KINDS.get(status, "InternalServerError")

    def fields(self) -> Json:
        return {
            "message": self.message,
            "type": self.kind,
            "param": self.param,
            "code": self.status,
        }


def invalid(cause: object, param: str | None = None) -> ApiError:
    """A body that does not fit the schema."""
    return ApiError(400, f"1 validation error: {cause}", param, "Bad Request")


def convert(value: object, shape: type[T]) -> T:
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise invalid(error) from error
