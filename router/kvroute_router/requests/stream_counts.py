"""What a stream has carried. Only its first and last few events are ever parsed."""

from collections import deque
from typing import Literal

from kvroute_router.base.errors import EngineGarbled
from kvroute_router.requests import replies, sse

# "finished" has a finish reason but no end marker yet.
Ending = Literal["open", "finished", "complete", "error"]

# The finish reason, the usage, the last event of an API's own and the end marker.
_CLOSING_EVENTS = 4
# Bounds the events parsed at the end, when the last read was a large one.
_TAIL_PARSED_EVENTS = 6


class StreamCounts:
    def __init__(self) -> None:
        # Counted from the first token on. Each is taken for one token, but for the closing ones.
        self.events = 0
        self.counts = replies.TokenCounts()
        self.response_id: str | None = None
        self.opening_events = 0
        # More than its opening has come, though perhaps no token.
        self.has_begun = False
        # The data of the engine's own error event.
        self.error: bytes | None = None
        self.tail: deque[bytes] = deque(maxlen=_CLOSING_EVENTS)
        self._closing_events = 0
        self._ending: Ending | None = None

    def add_opening(self, events: bytes) -> None:
        """Reads events up to the first token, or up to an error that comes before it."""
        parsed = 0
        for payload in sse.payloads(events):
            event = replies.read(payload)
            if not self.has_begun:
                if event.is_error or event.is_aborted:
                    self.error = payload
                    break
                if payload == replies.DONE:
                    raise EngineGarbled("ended the stream with no output")
                self.has_begun = not event.is_opening
            if event.response:
                self.response_id = event.response.id
            if event.has_output:
                self.events = max(1, sse.count(events) - parsed)
                break
            self.counts = event.update(self.counts)
            parsed += 1
        self.opening_events += parsed

    def close(self) -> Ending:
        """Reads how the stream ended and what usage it gave. No events may be added afterwards."""
        if self._ending is None:
            self._ending = self._read_tail()
        return self._ending

    @property
    def output_tokens(self) -> int:
        """By the engine's own count if it gave one. Valid after `close`."""
        return self.counts.output or max(self.events - self._closing_events, min(1, self.events))

    def _read_tail(self) -> Ending:
        ending: Ending = "open"
        for payload in list(sse.payloads(b"".join(self.tail)))[-_TAIL_PARSED_EVENTS:]:
            event = replies.read(payload)
            self.counts = event.update(self.counts)
            self._closing_events = 0 if event.has_output else self._closing_events + 1
            if event.is_error:
                ending, self.error = "error", payload
            elif event.is_last and ending in ("open", "finished"):
                ending = "complete"
            elif ending == "open" and event.finishes_choice:
                ending = "finished"
        return ending
