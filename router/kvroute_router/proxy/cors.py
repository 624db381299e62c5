"""Lets pages of the origins that the user names call the public port."""

import re
from collections.abc import Iterable, Mapping

from kvroute_common.errors import UserError

_is_origin = re.compile(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", re.ASCII).fullmatch
_is_header_list = re.compile(r"[\w, -]*", re.ASCII).fullmatch
_VARY = b"vary: origin\r\n"
_EXPOSED = b"access-control-expose-headers: retry-after, x-request-id, x-kvroute-worker\r\n"
_PREFLIGHT = b"access-control-allow-methods: GET, POST\r\naccess-control-max-age: 3600\r\n"


class Cors:
    """The constructor raises UserError. Keys travel in headers, so cookies are never allowed."""

    def __init__(self, origins: Iterable[str]) -> None:
        self._lines: dict[str, bytes] = {}
        for given in origins:
            if not _is_origin(origin := given.strip().lower().removesuffix("/")):
                raise UserError(f"--cors-origins: {given!r} is not like https://chat.example.com")
            allowed = b"access-control-allow-origin: %b\r\n" % origin.encode()
            self._lines[origin] = _VARY + allowed + _EXPOSED
        self._for_others = self._lines.get("*", _VARY)

    def lines(self, headers: Mapping[str, str]) -> bytes:
        """For every reply."""
        return self._lines.get(headers.get("origin", ""), self._for_others)

    def preflight_lines(self, headers: Mapping[str, str]) -> bytes | None:
        """What a preflight's reply has besides, or None if its origin is not allowed."""
        if self.lines(headers) is _VARY:
            return None
        # SDKs send many headers of their own, and a wildcard would not cover Authorization.
        asked = headers.get("access-control-request-headers", "")
        names = asked.encode() if _is_header_list(asked) else b""
        return _PREFLIGHT + b"access-control-allow-headers: %b\r\n" % names
