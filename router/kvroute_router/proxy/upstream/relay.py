"""An exchange whose reply goes on to the client as it arrives."""

import time

from kvroute_router.base.errors import EngineError, EngineFailure, EngineGarbled
from kvroute_router.base.limits import MAX_EVENT_BYTES, MAX_HELD_REPLY_BYTES
from kvroute_router.proxy.call import Call
from kvroute_router.proxy.headers import JSON_LINE, worker_line
from kvroute_router.proxy.upstream.connections import Headers
from kvroute_router.proxy.upstream.exchange import Exchange, Upstreams
from kvroute_router.requests import replies, sse
from kvroute_router.requests.apis import StreamState, api_of, engine_error
from kvroute_router.requests.paths import FREE_FORM_PATHS
from kvroute_router.requests.stream_counts import StreamCounts
from kvroute_router.requests.usage import USAGE_MARK, without_usage
from kvroute_router.routing.lease import Lease
from kvroute_router.routing.routed import RoutedRequest


class Relay(Exchange):
    """Once `run` has returned, the client has its whole reply.

    The events that open a stream are held until its first output, so that until then another
    worker can take over unseen.
    """

    def __init__(
        self, upstreams: Upstreams, call: Call, routed: RoutedRequest, lease: Lease
    ) -> None:
        super().__init__(upstreams, call, routed, lease)
        self._opening = b""
        self._response = call.response
        self._tally: StreamCounts | None = None
        # From the first token on, and unless the stream may be continued, events are only counted.
        self._steady_tally: StreamCounts | None = None
        self._is_long_reply = False
        self._reply_end = b""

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
            if tally.has_begun:
                self.call.sent_events += tally.opening_events + tally.events

    def on_head(self, status: int, headers: Headers) -> None:
        super().on_head(status, headers)
        fields = dict(headers)
        is_events = fields.get(b"content-type", b"").lower().startswith(b"text/event-stream")
        if is_events and status == 200 and b"content-encoding" not in fields:
            self._tally = StreamCounts()

    def on_chunk(self, chunk: bytes) -> bool:
        """Runs once for every token. Read as events, the framing is lines that mean nothing."""
        tally = self._steady_tally
        if tally is None or self.held or chunk.find(USAGE_MARK) >= 0:
            return False
        self._response.send_framed(chunk)
        self._count(tally, chunk)
        return True

    def on_body(self, data: bytes, last: bool) -> None:
        tally = self._tally
        is_whole = not last and not self.held and data[-2:] == b"\n\n"
        if is_whole and self._steady_tally and data.find(USAGE_MARK) < 0:
            self._response.send(data)
            self._count(self._steady_tally, data)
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
        error = None
        if transcript is not None:
            events, error = _before_engine_error(events)
        if not tally.events:
            events = self._open(tally, events)
        elif events:
            self._count(tally, events)
        if transcript is not None and events:
            events = transcript.adapt(events) if transcript.resumed else events
            transcript.record(events)
        if self.call.hides_usage:
            events = without_usage(events)
        is_ended = last and error is None and tally.close() != "open"
        if is_ended and tally.error is not None:
            error = tally.error
            events += self._after_error(tally, error)
        if events or is_ended:
            self._begin()
            self._response.send(events, last=is_ended)
        if error is not None:
            raise self._failure(error)
        if is_ended:
            self._finish()
        elif last:
            kind = EngineFailure if tally.has_begun else EngineGarbled
            raise kind("ended the stream before its output")

    def _open(self, tally: StreamCounts, events: bytes) -> bytes:
        """The events that may go to the client, which are none before the first output."""
        call = self.call
        tally.add_opening(events)
        if tally.error is not None:
            raise self._failure(tally.error)
        self._opening += events
        if not tally.has_begun:
            if len(self._opening) > MAX_EVENT_BYTES:
                raise EngineGarbled("sent many events and no output")
            return b""
        tally.tail.append(events)
        now, call.response_id = time.monotonic(), tally.response_id
        if call.is_stored and tally.response_id:
            self.routed.stored_response(self.lease, tally.response_id, now)
        self.is_flowing = True
        if tally.events:
            self.routed.first_token(now)
            if call.transcript is None:
                self._steady_tally = tally
                call.upload.release()
        events, self._opening = self._opening, b""
        return events

    def _failure(self, payload: bytes) -> EngineError:
        """An error event as the reply that it would have been, had it come before the head."""
        event = replies.read(payload)
        status = event.error_status
        body = payload if event.error and not event.type else engine_error(status, payload).body
        return EngineError(status, JSON_LINE + worker_line(self.lease.worker.id), body)

    def _after_error(self, tally: StreamCounts, payload: bytes) -> bytes:
        call, event = self.call, replies.read(payload)
        stream = StreamState(
            tally.opening_events + tally.events, call.response_id, call.route.model
        )
        error = engine_error(event.error_status, payload)
        return api_of(call.path).after_engine_error(error, event.type, stream)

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
        self._reply_end = replies.end_of(self._reply_end, data)
        if last:
            self.routed.usage(self.lease, *replies.counts_at_end(self._reply_end))
            self._finish()
        return None

    def _on_whole_reply(self, reply: replies.Event, body: bytes) -> None:
        is_compressed = bool(body) and any(name == b"content-encoding" for name, _ in self.headers)
        is_unreadable = is_compressed or self.call.path in FREE_FORM_PATHS
        # A stored response that failed is read back with its error.
        if reply.is_error and not reply.id:
            self.fail(self._failure(body))
        elif not (reply.choices or reply.id or is_unreadable or replies.is_reply(body)):
            self.fail(EngineGarbled("sent something that is no reply"))
        elif self._response.status:
            self.fail(EngineGarbled("answered a request for a stream with a whole reply"))
        else:
            self._response.send_whole(self.status, self.header_lines, body)
            super()._on_whole_reply(reply, body)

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


def _before_engine_error(events: bytes) -> tuple[bytes, bytes | None]:
    """The events ahead of an engine's own error, which another worker may yet make good, and it."""
    at = events.find(b'data: {"error"')
    if at < 0 or (at and events[at - 1] not in b"\r\n"):
        return events, None
    return events[:at], next(sse.payloads(events[at:]), b"")
