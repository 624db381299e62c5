"""Follows a worker's reply as the gateway shows it, and reports to the routed request."""

from kvroute_router.base.errors import EngineFailure
from kvroute_router.base.faults import Fault, fault_of
from kvroute_router.base.metrics import Outcome
from kvroute_router.requests import replies, sse
from kvroute_router.requests.stream_counts import StreamCounts
from kvroute_router.requests.usage import without_usage
from kvroute_router.routing.lease import Lease
from kvroute_router.routing.routed import RoutedRequest

# Of a longer reply that is no stream, only the usage at its end is read.
MAX_READ_BYTES = 2**20


class Reply:
    """`is_stored`: the engine keeps the response, for later requests to name.

    `hides_usage`: we asked for the stream's usage, and the client did not.
    """

    def __init__(
        self, routed: RoutedRequest, lease: Lease, is_stored: bool, hides_usage: bool
    ) -> None:
        self._routed, self._lease = routed, lease
        self._is_stored, self._hides_usage = is_stored, hides_usage
        self._reply_end = b""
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

    def on_body(self, data: bytes, is_last: bool, now: float) -> bytes:
        """Returns what the client is to get now."""
        if (stream := self._stream) is None:
            self._held += data[: MAX_READ_BYTES - len(self._held)]
            self._reply_end = replies.end_of(self._reply_end, data)
            return data
        try:
            events = sse.take_whole_events(self._held, data)
        except EngineFailure:
            # The gateway still delivers it. It only goes uncounted.
            events, self._held = bytes(self._held), bytearray()
            return events if self._hides_usage else data
        if events:
            self._count(stream, events, now)
        if not self._hides_usage:
            return data
        return without_usage(events) + (self._held if is_last else b"")

    def _count(self, stream: StreamCounts, events: bytes, now: float) -> None:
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
        elif len(self._held) == MAX_READ_BYTES:
            self._routed.usage(self._lease, *replies.counts_at_end(self._reply_end))
        elif is_whole:
            reply = replies.read(bytes(self._held))
            self._routed.usage(self._lease, *reply.update(replies.TokenCounts()))
            self._bind(reply.id, now)
        return Outcome.OK if is_whole else Outcome.CANCELLED

    def _bind(self, response_id: str | None, now: float) -> None:
        if self._is_stored and response_id:
            self._is_stored = False
            self._routed.stored_response(self._lease, response_id, now)
