"""Logging for every command: one line a record, as text or JSON."""

import json
import logging
import re
from contextvars import ContextVar
from datetime import UTC, datetime

from kvroute_common.log_writer import LogWriter

request_id: ContextVar[str] = ContextVar("request_id", default="")

_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_STDERR = 2
_is_one_word = re.compile(r'[^\s"=]*').fullmatch


def _timestamp(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


class JsonFormatter(logging.Formatter):
    """Adds the keys of `extra={"fields": {...}}` to the record."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _timestamp(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if current := request_id.get():
            entry["request_id"] = current
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def _field(key: str, value: object) -> str:
    """As in logfmt, a value that could pass for more fields is quoted."""
    text = str(value)
    return f"{key}={text if _is_one_word(text) else json.dumps(text, ensure_ascii=False)}"


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        parts = [_timestamp(record), record.levelname, record.getMessage()]
        parts += [_field(key, value) for key, value in getattr(record, "fields", {}).items()]
        if current := request_id.get():
            parts.append(_field("request_id", current))
        # Names chosen by users must not forge a line or drive the terminal.
        line = " ".join(parts).translate(_CONTROL_ESCAPES)
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


def _without_request_text(record: logging.LogRecord) -> bool:
    """aiohttp's parsing errors quote the offending line, which may hold a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    if type(error).__module__ == "aiohttp.http_exceptions":
        record.msg, record.args = f"{record.getMessage()}: {type(error).__name__}", ()
        record.exc_info = None
    return True


def configure(level: str, log_format: str) -> None:
    handler = LogWriter(_STDERR)
    handler.addFilter(_without_request_text)
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    # These log every download at INFO.
    for library in ("httpx", "httpx2"):
        logging.getLogger(library).setLevel(logging.WARNING)


def flush() -> None:
    """Waits a moment for the lines logged so far, so that what is printed next comes after them."""
    for handler in logging.root.handlers:
        handler.flush()
