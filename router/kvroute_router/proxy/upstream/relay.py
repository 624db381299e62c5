"""An exchange whose reply goes on to the client as it arrives."""

import time

from kvroute_router.base.errors import EngineError, EngineFailure
from kvroute_router.base.limits import MAX_HELD_REPLY_BYTES
from kvroute_router.base.metrics import Outcome
from kvroute_router.proxy.call import Call
from kvroute_router.proxy.upstream.connections import Headers
from kvroute_router.proxy.upstream.exchange import Exchange, Upstreams
from kvroute_router.requests import replies, sse
from kvroute_router.requests.stream_counts import StreamCounts
from kvroute_router.routing.lease import Lease
from kvroute_router.routing.routed import RoutedRequest

# A stream's head waits this long for the first event: one write fewer, and a retry in that time
# still gets to choose the status.
HEAD_WAIT_SECONDS = 0.5

_OUTCOMES = {"refused": Outcome.CLIENT_ERROR, "error": Outcome.FAILED}


class Relay(Exchange):
    """Once `run` has returned, the client has its whole reply, and `outcome` says what it was."""

    def __init__(
        self, upstreams: Upstreams, call: Call, routed: RoutedRequest, lease: Lease
    ) -> None:
        super().__init__(upstreams, call, routed, lease)
        self.outcome = Outcome.OK
        self._response = call.response
        self._tally: StreamCounts | None = None
        # From the first token on, and unless the stream may be continued, events are only counted.
        self._is_steady = False
        self._is_long_reply = False

    @property
    def has_sent_end_marker(self) -> bool:
        return self._tally is not None and self._tally.close() == "complete"

    def report_output(self) -> None:
        """Reports what the stream carried. Call it once, before the attempt ends."""
        if (tally := self._tally) is not None:
            tally.close()
            self.routed.usage(
                self.lease, tally.counts.prompt, tally.counts.cached, tally.output_tokens
            )
            self.call.sent_events += tally.opening_events + tally.events

    def on_head(self, status: int, headers: Headers) -> None:
        super().on_head(status, headers)
        fields = dict(headers)
        is_events = fields.get(b"content-type", b"").lower().startswith(b"text/event-stream")
        if is_events and status == 200 and b"content-encoding" not in fields:
            self._tally = StreamCounts()

    def on_body(self, data: bytes, last: bool) -> None:
        tally = self._tally
        if self._is_steady and tally and not last and not self.held and data[-2:] == b"\n\n":
            self._response.send_more(data)
            self._count(tally, data)
            return
        if last:
            # The connection is back in the pool, and no longer this request's to pause or close.
            self._connection = self._response.connection.source = None
        if tally is None:
            self._on_plain_body(data, last)
            return
        try:
            self._on_stream_body(tally, data, last)
        except EngineFailure as failure:
            self.fail(failure)

    def fail(self, failure: Exception) -> None:
        if self.has_sent_end_marker:
            self._response.send(b"", last=True)
            self._finish()
        else:
            super().fail(failure)

    def check(self, now: float, is_worker_sending: bool) -> None:
        if self._response.connection.writing_paused:
            self.quiet_since = now
        elif (
            self._tally and not self._response.status and now > self.started_at + HEAD_WAIT_SECONDS
        ):
            self._begin()
            self._response.send(b"")
        super().check(now, is_worker_sending)

    def _patience(self) -> tuple[float, str]:
        if self._is_long_reply or (self._tally and self._tally.events):
            return self._upstreams.settings.idle_timeout_seconds, "output"
        return super()._patience()

    def _count(self, tally: StreamCounts, events: bytes) -> None:
        self.is_flowing = True
        tally.tail.append(events)
        tally.events += events.count(b"\n\n") or sse.count(events)
        if tally.events >= self.lease.next_block_at:
            self.routed.output(tally.events, time.monotonic())

    def _on_stream_body(self, tally: StreamCounts, data: bytes, last: bool) -> None:
        is_whole = not self.held and data.endswith(b"\n\n")
        events = data if is_whole else sse.take_whole_events(self.held, data)
        if last and self.held.strip() == b"data: [DONE]":
            events += sse.event(replies.DONE)
        transcript = self.call.transcript
        has_error = False
        if transcript is not None:
            events, has_error = _before_engine_error(events, bool(self._response.status))
        if events and tally.events:
            self._count(tally, events)
        elif events:
            self._open(tally, events)
        if transcript is not None and events:
            events = transcript.adapt(events) if transcript.resumed else events
            transcript.record(events)
        is_ended = last and not has_error and tally.close() != "open"
        if events or is_ended:
            self._begin()
            self._response.send(events, last=is_ended)
        if is_ended:
            self.outcome = _OUTCOMES.get(tally.close(), Outcome.OK)
            self._finish()
        elif has_error:
            raise EngineError("failed while generating")
        elif last:
            raise EngineFailure("ended the stream before its output")

    def _open(self, tally: StreamCounts, events: bytes) -> None:
        call, is_first = self.call, not tally.opening_events
        if not tally.add_opening(events) and is_first:
            tally.opening_events = 0
            raise EngineError("failed the request", (self.status, self.header_lines, events))
        tally.tail.append(events)
        now = time.monotonic()
        if is_first and call.is_stored and tally.response_id:
            self.routed.stored_response(self.lease, tally.response_id, now)
        if tally.events:
            self.is_flowing = True
            self.routed.first_token(now)
            if call.transcript is None:
                self._is_steady = True
                call.upload.release()

    def _on_plain_body(self, data: bytes, last: bool) -> None:
        if not self._is_long_reply:
            may_relay = self.status < 300 and not self._response.status
            if last or not may_relay or len(self.held) + len(data) <= MAX_HELD_REPLY_BYTES:
                return super().on_body(data, last)
            self._is_long_reply = True
            data, self.held = bytes(self.held) + data, bytearray()
            self._begin()
        self.is_flowing = True
        self._response.send(data, last)
        if last:
            self._finish()
        return None

    def _on_whole_reply(self) -> None:
        if self.status >= 400 or self._response.status:
            self.outcome = Outcome.CLIENT_ERROR
        self.call.send_whole(self.status, self.header_lines, bytes(self.held))
        super()._on_whole_reply()

    def _begin(self) -> None:
        if not self._response.status:
            self.call.is_stream = self._tally is not None
            self._response.begin(self.status, self.header_lines)
        client = self._response.connection
        if self._connection is not None and client.source is None:
            client.read_from(self._connection.transport)

    def hang_up(self) -> None:
        self._response.connection.source = None
        super().hang_up()


def _before_engine_error(events: bytes, has_begun: bool) -> tuple[bytes, bool]:
    """The events ahead of an engine's own error, which another worker may yet make good."""
    at = events.find(b'data: {"error"')
    if at < 0 or not (at or has_begun) or (at and events[at - 1] not in b"\r\n"):
        return events, False
    if replies.read(next(sse.payloads(events[at:]))).is_client_error:
        return events, False
    return events[:at], True
