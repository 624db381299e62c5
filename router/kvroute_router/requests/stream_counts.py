"""What a stream has carried. Only its first and last few events are ever parsed."""

from collections import deque
from typing import Literal

from kvroute_router.requests import replies, sse

# "finished" has a finish reason but no end marker yet; "refused" is an engine's 4xx in an event.
Ending = Literal["open", "finished", "complete", "refused", "error"]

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
        self.tail: deque[bytes] = deque(maxlen=_CLOSING_EVENTS)
        self._closing_events = 0
        self._ending: Ending | None = None

    def add_opening(self, events: bytes) -> bool:
        """Reads events up to the first token. Returns False if the engine failed before it."""
        parsed, is_sound = 0, True
        for payload in sse.payloads(events):
            event = replies.read(payload)
            if event.has_output:
                self.events = max(1, sse.count(events) - parsed)
                break
            if event.is_error and not event.is_client_error:
                is_sound = False
            self.counts = event.update(self.counts)
            if event.response:
                self.response_id = event.response.id
            parsed += 1
        self.opening_events += parsed
        return is_sound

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
                ending = "refused" if event.is_client_error else "error"
            elif event.is_last and ending in ("open", "finished"):
                ending = "complete"
            elif ending == "open" and event.finishes_choice:
                ending = "finished"
        return ending
