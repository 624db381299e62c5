"""A value that follows the files that it is made from."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from kvroute_common import secret_files
from kvroute_common.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

RELOAD_SECONDS = 1.0
# A file that is being written in place is empty or cut short for a moment.
SETTLE_SECONDS = 0.05


class Reloaded(Generic[T]):
    """A value made from files. It stays as it was while they are missing or wrong."""

    def __init__(self, what: str, paths: list[Path], load: Callable[[bytes], T]) -> None:
        # Why the value is older than the files, if it is.
        self.problem = ""
        self._what = f"{what} from {' and '.join(map(str, paths))}"
        self._paths = paths
        self._load = load
        try:
            self._content = self._read()
            self.value = load(self._content)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot load {self._what}: {error}") from error

    def refresh(self) -> None:
        """Blocks."""
        try:
            if (content := self._read()) != self._content:
                time.sleep(SETTLE_SECONDS)
                if content != self._read():
                    return
                self.value, self._content = self._load(content), content
                log.info("reloaded %s", self._what)
            self.problem = ""
        except (OSError, ValueError) as error:
            problem = f"cannot reload {self._what}, so nothing changes: {error}"
            if problem != self.problem:
                log.warning("%s", problem)
            self.problem = problem

    def _read(self) -> bytes:
        return b"".join(map(secret_files.read, self._paths))
