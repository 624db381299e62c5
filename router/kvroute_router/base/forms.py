"""Multipart bodies: their short text fields are read and edited, and files are never copied."""

from collections.abc import Iterator, Mapping
from email.message import Message
from email.parser import BytesHeaderParser
from typing import Any

from kvroute_router.base.errors import ApiError
from kvroute_router.base.limits import MAX_HEADER_BYTES

MAX_PARTS = 256
# Only these matter to routing.
_READ_FIELDS = ("model", "stream")


def is_form(raw: bytes) -> bool:
    """For a body that has been decoded, in one way or the other."""
    return raw.startswith(b"--")


def decode(raw: bytes, content_type: str) -> dict[str, Any]:
    """Raises ApiError."""
    header = Message()
    header["content-type"] = content_type
    boundary = header.get_boundary()
    if header.get_content_type() != "multipart/form-data" or not boundary:
        raise ApiError(415, "unsupported_media_type", "Send this route multipart/form-data.")
    if not raw.startswith(b"--%b\r\n" % boundary.encode(errors="replace")):
        raise _invalid("it does not begin with its boundary")
    fields: dict[str, Any] = {}
    for name, start, end in _parts(raw):
        if name in _READ_FIELDS:
            if name in fields or end - start > MAX_HEADER_BYTES:
                raise _invalid(f"'{name}' is repeated or too long")
            fields[name] = raw[start:end].decode(errors="replace")
    fields["stream"] = fields.get("stream", "").lower() in ("true", "1", "yes", "on")
    return fields


def edit(raw: bytes, changes: Mapping[str, Any]) -> bytes:
    """Replaces the fields that the form has. An engine reads no others from it."""
    pieces: list[bytes | memoryview] = []
    done = 0
    for name, start, end in _parts(raw):
        if isinstance(value := changes.get(name), str):
            pieces += (memoryview(raw)[done:start], value.encode())
            done = end
    return b"".join((*pieces, memoryview(raw)[done:])) if pieces else raw


def _parts(raw: bytes) -> Iterator[tuple[str, int, int]]:
    """Each part's name, and where its value starts and ends."""
    at = raw.index(b"\r\n")
    delimiter = b"\r\n" + raw[:at]
    for _ in range(MAX_PARTS):
        head_end = raw.find(b"\r\n\r\n", at, at + MAX_HEADER_BYTES)
        end = raw.find(delimiter, head_end + 2)
        if head_end < 0 or end < 0 or not raw.startswith(b"\r\n", at):
            raise _invalid("a part is malformed or cut short")
        head = BytesHeaderParser().parsebytes(raw[at + 2 : head_end])
        name = head.get_param("name", header="content-disposition")
        if not isinstance(name, str):
            raise _invalid("a part has no plain name")
        yield name, min(head_end + 4, end), end
        if raw.startswith(b"--", at := end + len(delimiter)):
            return
    raise _invalid(f"it has more than {MAX_PARTS} parts")


def _invalid(cause: str) -> ApiError:
    return ApiError(400, "invalid_form", f"The body is not a valid form: {cause}.")
