"""Which headers cross the router, as the lines that go on the wire."""

import random
import re
from collections.abc import Sequence
from functools import lru_cache
from http import HTTPStatus

from kvroute_router.base.errors import ApiError
from kvroute_router.requests.routes import KEY_HEADERS, WITHHELD_HEADERS, worker_header

# These describe one connection, or are written anew for the next.
_NEVER_COPIED = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade http2-settings content-length x-request-id".split()
)
# Engines allow every origin by default, and which may call is for the router to say.
NOT_TO_CLIENT = _NEVER_COPIED | frozenset(
    b"x-kvroute-worker access-control-allow-origin access-control-allow-credentials "
    b"access-control-expose-headers".split()
)
NOT_TO_ENGINE = _NEVER_COPIED | {b"host", b"expect", *map(str.encode, WITHHELD_HEADERS)}
CREDENTIALS = frozenset(map(str.encode, KEY_HEADERS))
JSON_LINE = b"content-type: application/json\r\n"
_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
}

_is_plain_id = re.compile(r"[\w.:=+/@;-]{1,128}", re.ASCII).fullmatch


def status_line(status: int) -> bytes:
    return _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status


def error_lines(error: ApiError) -> bytes:
    return JSON_LINE + "".join(f"{k}: {v}\r\n" for k, v in error.headers.items()).encode()


def copy(headers: Sequence[tuple[bytes, bytes]], left_out: frozenset[bytes]) -> bytes:
    """Both HTTP parsers have already refused line breaks in names and values."""
    lines, named = b"", list[bytes]()
    for header in headers:
        if (name := header[0].lower()) not in left_out:
            lines += b"%b: %b\r\n" % header
        elif name == b"connection":
            named += header[1].lower().replace(b",", b" ").split()
    # Those that `connection` names are for this connection alone.
    return lines if left_out.issuperset(named) else copy(headers, left_out.union(named))


def request_id(offered: str | None) -> str:
    return offered if offered and _is_plain_id(offered) else f"{random.getrandbits(128):032x}"


@lru_cache(maxsize=4096)
def worker_line(worker: str) -> bytes:
    return b"x-kvroute-worker: %b\r\n" % worker_header(worker).encode()
