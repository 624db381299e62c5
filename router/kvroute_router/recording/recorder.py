"""Appends rows from a thread, so that neither hashing nor a slow disk holds a request."""

import asyncio
import contextlib
import logging
import os
import queue
import threading
from collections.abc import AsyncIterator
from pathlib import Path

from kvroute_common.bus import Bus
from kvroute_common.errors import UserError
from kvroute_router.base.limits import MIB
from kvroute_router.recording.rows import Finished, RowWriter
from kvroute_router.recording.shared_key import SharedKey

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 1024 * MIB
MAX_WAITING_BYTES = 64 * MIB
# How long a router that is stopping waits for the disk.
FLUSH_SECONDS = 2.0
_ROW_OVERHEAD_BYTES = 1024


class TraceRecorder:
    """Drops the rows that cannot wait, and stops for good when the file is full or fails."""

    def __init__(self, path: Path, max_bytes: int = MAX_FILE_BYTES) -> None:
        self.dropped_rows = 0
        self.is_stopped = False
        self._path = path
        self._max_bytes = max_bytes
        self._key = SharedKey()
        self._waiting: queue.SimpleQueue[Finished | None] = queue.SimpleQueue()
        # Each is written by one thread only.
        self._added_bytes = self._taken_bytes = 0

    def add(self, request: Finished) -> None:
        if self.is_stopped:
            return
        if self._added_bytes - self._taken_bytes < MAX_WAITING_BYTES:
            self._added_bytes += _size(request)
            self._waiting.put(request)
            return
        if not self.dropped_rows:
            log.warning("%s is not written fast enough, so it will miss requests", self._path)
        self.dropped_rows += 1

    @contextlib.asynccontextmanager
    async def running(self, bus: Bus, subject: str) -> AsyncIterator[None]:
        # Without O_NONBLOCK, opening a pipe would wait for its reader.
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        try:
            descriptor = os.open(self._path, flags, 0o600)
        except OSError as error:
            raise UserError(f"cannot write {self._path}: {error.strerror}") from error
        os.set_blocking(descriptor, True)
        thread = threading.Thread(target=self._run, args=(descriptor,), name="trace", daemon=True)
        thread.start()
        agreeing = asyncio.create_task(self._key.keep_agreeing(bus, subject))
        try:
            yield
        finally:
            agreeing.cancel()
            self._waiting.put(None)
            await asyncio.to_thread(thread.join, FLUSH_SECONDS)
            if self.dropped_rows:
                log.warning("%s misses %d requests", self._path, self.dropped_rows)

    def _run(self, descriptor: int) -> None:
        try:
            self._keep_writing(descriptor)
        except OSError as error:
            log.error("stopped recording: cannot write %s: %s", self._path, error.strerror)
        finally:
            self.is_stopped = True
            os.close(descriptor)
            while not self._waiting.empty():
                self._waiting.get()

    def _keep_writing(self, descriptor: int) -> None:
        rows, size = RowWriter(), 0
        while request := self._waiting.get():
            line = rows.line(request, self._key.secret)
            self._taken_bytes += _size(request)
            # Other routers may append to the same file, and a pipe has no size.
            size = max(size, os.fstat(descriptor).st_size)
            if size + len(line) > self._max_bytes:
                log.warning("stopped recording: %s is full, at %d bytes", self._path, size)
                return
            # One write keeps a row whole among other routers'.
            if (written := os.write(descriptor, line)) < len(line):
                os.ftruncate(descriptor, os.fstat(descriptor).st_size - written)
                raise OSError(0, "there is no room for a whole row")
            size += written


def _size(request: Finished) -> int:
    names = (request.session_id, *request.partition)
    return _ROW_OVERHEAD_BYTES + len(request.prompt.tokens) + sum(len(n or "") for n in names)
