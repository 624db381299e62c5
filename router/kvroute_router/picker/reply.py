"""Follows a worker's reply as the gateway shows it, and reports to the routed request."""

from kvroute_router.base.errors import EngineFailure
from kvroute_router.base.faults import Fault, fault_of
from kvroute_router.base.metrics import Outcome
from kvroute_router.requests import replies, sse
from kvroute_router.requests.stream_counts import StreamCounts
from kvroute_router.routing.lease import Lease
from kvroute_router.routing.routed import RoutedRequest

# A reply that is no stream is read for its usage only up to this size.
MAX_READ_BYTES = 2**20


class Reply:
    """`is_stored`: the engine keeps the response, for later requests to name."""

    def __init__(self, routed: RoutedRequest, lease: Lease, is_stored: bool) -> None:
        self._routed, self._lease, self._is_stored = routed, lease, is_stored
        self._status = 0
        self._fault: Fault | None = None
        self._stream: StreamCounts | None = None
        self._held = bytearray()

    def on_head(self, status: int, content_type: str, now: float) -> None:
        self._status = status
        if status < 300:
            self._routed.accepted(self._lease, now)
        if status == 200 and content_type.lower().startswith("text/event-stream"):
            self._stream = StreamCounts()

    def on_body(self, data: bytes, now: float) -> None:
        if (stream := self._stream) is None:
            self._held += data[: MAX_READ_BYTES - len(self._held)]
            return
        try:
            events = sse.take_whole_events(self._held, data)
        except EngineFailure:
            # The gateway still delivers it. It only goes uncounted.
            self._held.clear()
            return
        if not events:
            return
        stream.tail.append(events)
        if stream.events:
            stream.events += sse.count(events)
            self._routed.output(stream.events, now)
            return
        try:
            stream.add_opening(events)
        except EngineFailure as failure:
            self._fault = failure.fault
        self._bind(stream.response_id, now)
        if stream.events:
            self._routed.first_token(now)

    def end(self, is_whole: bool, now: float) -> None:
        """Call it however the request ends. Only the first call counts."""
        if self._lease.is_ended:
            return
        outcome = self._read_ending(is_whole, now)
        if self._fault is not None:
            self._routed.fail(self._lease, False, now, self._fault)
        self._routed.end(outcome, now)

    def _read_ending(self, is_whole: bool, now: float) -> Outcome:
        """For if it finds no fault."""
        if self._status >= 300:
            self._fault = fault_of(self._status, bytes(self._held))
        elif (stream := self._stream) is not None:
            ending, counts = stream.close(), stream.counts
            self._routed.usage(self._lease, counts.prompt, counts.cached, stream.output_tokens)
            if stream.error is not None:
                self._fault = fault_of(replies.read(stream.error).error_status, stream.error)
            elif is_whole and ending == "open":
                self._fault = Fault.CRASHED
            # Many clients hang up at the end marker, without waiting for the end of the body.
            is_whole = is_whole or ending == "complete"
        elif is_whole:
            reply = replies.read(bytes(self._held))
            self._routed.usage(self._lease, *reply.update(replies.TokenCounts()))
            self._bind(reply.id, now)
        return Outcome.OK if is_whole else Outcome.CANCELLED

    def _bind(self, response_id: str | None, now: float) -> None:
        if self._is_stored and response_id:
            self._is_stored = False
            self._routed.stored_response(self._lease, response_id, now)
