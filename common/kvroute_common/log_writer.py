"""Writes log lines from a thread, so that a reader that stalls cannot stop an event loop."""

import logging
import os
import select
import threading
import time

MAX_WAITING_BYTES = 4 << 20
# How long a process that is ending waits for its log's reader.
FLUSH_SECONDS = 1.0
# A busy log is written in batches: waking the thread for every line would cost more than the line.
_BATCH_SECONDS = 0.02


class LogWriter(logging.Handler):
    """Lines beyond `max_waiting_bytes` are dropped, and a later line says how many."""

    def __init__(self, descriptor: int, max_waiting_bytes: int = MAX_WAITING_BYTES) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._max_waiting_bytes = max_waiting_bytes
        self._changed = threading.Condition()
        # It includes what the thread is writing.
        self._waiting = bytearray()
        self._dropped_lines = 0
        self._is_closed = False
        threading.Thread(target=self._keep_writing, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._line(record)
        except Exception:
            return self.handleError(record)
        with self._changed:
            if self._waiting and len(self._waiting) + len(line) > self._max_waiting_bytes:
                self._dropped_lines += 1
            else:
                self._waiting += line
                self._changed.notify_all()
        return None

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, FLUSH_SECONDS)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        super().close()

    def _line(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _keep_writing(self) -> None:
        while lines := self._next_lines():
            self._write(lines)
            with self._changed:
                del self._waiting[: len(lines)]
                if count := self._dropped_lines:
                    self._dropped_lines = 0
                    message = f"dropped {count} log lines, because the log was not read in time"
                    notice = logging.LogRecord(__name__, logging.WARNING, "", 0, message, (), None)
                    self._waiting += self._line(notice)
                self._changed.notify_all()
            time.sleep(_BATCH_SECONDS)

    def _next_lines(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            return bytes(self._waiting)

    def _write(self, lines: bytes) -> None:
        """Not through `sys.stderr`, whose lock a stalled write would keep when the process ends."""
        rest = memoryview(lines)
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select.select((), (self._descriptor,), ())
            except OSError:
                # A full disk or a closed pipe, and nowhere to say so.
                return
