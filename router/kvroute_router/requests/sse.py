"""Server-sent events: cutting a byte stream at the ends of events, and reading their data."""

from collections.abc import Iterator

from kvroute_router.base.errors import EngineGarbled
from kvroute_router.base.limits import MAX_EVENT_BYTES

# Lines end in LF, CRLF or CR, and an empty line ends an event.
_EVENT_ENDS = (b"\n\n", b"\n\r\n", b"\r\r")


def take_whole_events(partial: bytearray, data: bytes) -> bytes:
    """Appends `data` to `partial`, and moves out every event that is now whole."""
    start = max(0, len(partial) - 2)
    partial += data
    end = 0
    for mark in _EVENT_ENDS:
        if (found := partial.rfind(mark, start)) >= 0:
            end = max(end, found + len(mark))
    events = bytes(partial[:end])
    del partial[:end]
    if len(partial) > MAX_EVENT_BYTES:
        raise EngineGarbled("sent an event that is too large")
    return events


def event_around(events: bytes, at: int) -> tuple[int, int]:
    """Where the whole event that holds this offset starts and ends."""
    start, end = 0, len(events)
    for mark in _EVENT_ENDS:
        if (found := events.rfind(mark, 0, at)) >= 0:
            start = max(start, found + len(mark))
        if (found := events.find(mark, at)) >= 0:
            end = min(end, found + len(mark))
    return start, end


def count(events: bytes) -> int:
    return events.count(b"\n\n") or events.count(b"\r\n\r\n") or events.count(b"\r\r")


def payloads(events: bytes) -> Iterator[bytes]:
    """The data of each whole event. Comments have none."""
    lines: list[bytes] = []
    for line in events.splitlines():
        if line.startswith(b"data:"):
            lines.append(line[6:] if line.startswith(b"data: ") else line[5:])
        elif lines and not line:
            yield b"\n".join(lines)
            lines = []


def event(data: bytes, name: bytes = b"") -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name, data) if name else b"data: %b\n\n" % data
