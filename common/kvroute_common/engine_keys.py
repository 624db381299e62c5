"""The keys that engines demand. While one is rotated, some engines want the old and some the new.

Nothing watches the file: it is read again when an engine refuses a key.
"""

import logging
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import aiohttp
from yarl import URL

from kvroute_common import secret_files
from kvroute_common.errors import UserError

log = logging.getLogger(__name__)

REFUSED_STATUSES = (401, 403)
# Each may cost a request one more round trip, on the first call to an engine.
MAX_KEYS = 8
MAX_ENGINES = 16_384
# How long an engine that took none of the keys is reported.
REPORT_SECONDS = 120.0


class EngineKeys:
    """False if there is no key to send. The constructor raises UserError."""

    def __init__(self, key: str | None = None, path: Path | None = None) -> None:
        self._path = path
        self._keys = [key.strip()] if key and key.strip() else []
        self._last_taken: dict[str, str] = {}
        self._refusal: tuple[str, float] | None = None
        if not all(map(str.isprintable, self._keys)):
            raise UserError("--engine-api-key holds a line break or another control character")
        try:
            self._reload()
        except (OSError, ValueError) as error:
            raise UserError(f"cannot load engine keys from {path}: {error}") from error

    @classmethod
    def of(cls, keys: Self | str | None) -> Self:
        return cls(keys) if keys is None or isinstance(keys, str) else keys

    def __bool__(self) -> bool:
        return bool(self._keys)

    def first(self, engine: str) -> str:
        """`engine` is its host and port."""
        return self._last_taken.get(engine) or self._keys[0]

    def another(self, engine: str, refused: Collection[str]) -> str | None:
        """The key to try next, which `first` then gives for this engine too."""
        try:
            self._reload()
        except (OSError, ValueError) as error:
            log.debug("cannot reload engine keys from %s: %s", self._path, error)
        key = next((key for key in self._keys if key not in refused), None)
        if key is None:
            if self.refusing_engine(now := time.monotonic()) is None:
                log.warning("the engine at %s takes none of the engine keys", engine)
            self._refusal = (engine, now)
            return None
        if len(self._last_taken) >= MAX_ENGINES:
            self._last_taken.clear()
        self._last_taken[engine] = key
        return key

    def refusing_engine(self, now: float) -> str | None:
        """One that has lately taken none of the keys."""
        is_recent = self._refusal and now - self._refusal[1] < REPORT_SECONDS
        return self._refusal[0] if self._refusal and is_recent else None

    async def request(
        self,
        session: aiohttp.ClientSession,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        **options: Any,
    ) -> aiohttp.ClientResponse:
        """As `session.request`, with each key in turn until the engine takes one."""
        if not self:
            return await session.request(method, url, headers=headers, **options)
        engine = URL(url).host_port_subcomponent or ""
        tried = [self.first(engine)]
        while True:
            keyed = {**(headers or {}), "Authorization": f"Bearer {tried[-1]}"}
            reply = await session.request(method, url, headers=keyed, **options)
            if reply.status not in REFUSED_STATUSES or not (key := self.another(engine, tried)):
                return reply
            reply.release()
            tried.append(key)

    def _reload(self) -> None:
        """Keys that have left the file stay, last: an engine keeps its key until it restarts."""
        if self._path is None:
            return
        # Kubernetes keeps a mounted Secret's past versions under names that begin with a dot.
        files = sorted(self._path.glob("[!.]*")) if self._path.is_dir() else [self._path]
        lines = (line for file in files for line in secret_files.lines(secret_files.read(file)))
        found = [key for line in lines if _is_key(key := line.strip())]
        if not found:
            raise ValueError("it has no key")
        self._keys = list(dict.fromkeys(found + self._keys))[:MAX_KEYS]


def _is_key(line: str) -> bool:
    return line.isascii() and line.isprintable() and line.partition(" ")[0] not in ("", "#")
