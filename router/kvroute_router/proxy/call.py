"""One client request, as it stands between its attempts on workers."""

import asyncio
import re
from dataclasses import dataclass, field
from typing import Any

from kvroute_router.base import bodies
from kvroute_router.base.errors import ApiError, EngineError, EngineFailure
from kvroute_router.base.faults import Fault
from kvroute_router.base.metrics import Outcome
from kvroute_router.base.uploads import Upload
from kvroute_router.engines import dialect_of
from kvroute_router.proxy.continuation import Transcript
from kvroute_router.proxy.headers import JSON_LINE, worker_line
from kvroute_router.proxy.response import Response
from kvroute_router.proxy.upstream.connections import Origin
from kvroute_router.requests.apis import StreamState, api_of, engine_error
from kvroute_router.requests.director import Elsewhere
from kvroute_router.routing.lease import Lease
from kvroute_router.routing.request import RouteRequest
from kvroute_router.routing.routed import RoutedRequest

_STREAM_LINES = (
    b"content-type: text/event-stream\r\ncache-control: no-cache\r\nx-accel-buffering: no\r\n"
)
_without_content_lines = re.compile(rb"^content-.*\n", re.MULTILINE).sub


@dataclass(eq=False, slots=True, kw_only=True)
class Call:
    method: str
    path: str
    query: str
    header_lines: bytes
    upload: Upload
    route: RouteRequest
    response: Response
    # Whether the engine is expected to keep the response, for later requests to name.
    is_stored: bool = False
    elsewhere: tuple[Elsewhere, ...] = ()
    # The router has asked for the stream's usage, and the client has not.
    hides_usage: bool = False
    # Present if a broken stream may be continued, which `changes` to the body then asks for.
    transcript: Transcript | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    # How much of an answer the client has. The head of a stream and signs of life are none.
    sent_events: int = 0
    response_id: str | None = None
    quiet_since: float = 0.0
    is_stream: bool = False
    routed: RoutedRequest | None = None
    # What the client is told unless a later attempt does better.
    failure: EngineFailure | None = None
    worker: str = ""
    outcome: Outcome = Outcome.CANCELLED

    def wire(
        self, lease: Lease, origin: Origin, handoff: dict[str, Any], engine_key: str | None
    ) -> tuple[bytes, bytes]:
        """The head and the body to send to the lease's worker. Raises ApiError."""
        if self.upload.lost:
            raise self.upload.lost
        changes, lines = {**self.changes, **handoff}, self.header_lines
        if engine_key:
            lines += b"authorization: Bearer %b\r\n" % engine_key.encode()
        if (rank := lease.pinned_rank) is not None:
            line, fields = dialect_of(lease.worker.engine).pin_rank(rank)
            lines += line
            changes |= fields if self.upload.body else {}
        body = bodies.edit(self.upload.body, changes)
        target = f"{self.path}?{self.query}" if self.query else self.path
        head = b"%b %b%b HTTP/1.1\r\nhost: %b\r\ncontent-length: %d\r\n%b\r\n" % (
            self.method.encode(),
            origin.path_prefix,
            target.encode(errors="surrogateescape"),
            origin.host_header,
            len(body),
            lines,
        )
        return head, body

    def on_sent(self, transport: asyncio.WriteTransport) -> None:
        """Lets go of what it can, since a request may run for minutes."""
        self.route.forget_tokens()
        self.upload.lend(transport)

    def keep_alive(self, now: float) -> None:
        """The first sign of life needs a head, and so fixes the status at 200."""
        response, self.quiet_since = self.response, now
        if not response.status:
            self.is_stream = True
            response.begin(200, _STREAM_LINES + (worker_line(self.worker) if self.worker else b""))
        if self.is_stream and not response.ended and not response.connection.writing_paused:
            response.show_life()

    def send_failure(self, failure: EngineFailure) -> None:
        if isinstance(failure, EngineError):
            self._send_engine_error(failure)
        else:
            self.send_error(failure.for_client())
        self.outcome = Outcome.CLIENT_ERROR if failure.fault.is_refusal else Outcome.FAILED

    def send_error(self, error: ApiError) -> None:
        """A reply that has begun and is no stream is left unended, and so is cut off."""
        self.outcome = Outcome.FAILED if error.status >= 500 else Outcome.CLIENT_ERROR
        if not self.response.status:
            self.response.send_error(error)
        elif self.is_stream and not self.response.ended:
            stream = StreamState(self.sent_events, self.response_id, self.route.model)
            self.response.send(api_of(self.path).error_events(error, stream), last=True)

    def _send_engine_error(self, error: EngineError) -> None:
        """Unchanged, if the client has no head yet and can read it."""
        lines, is_full = error.header_lines, error.fault is Fault.FULL
        if self.response.status:
            wait = {"retry-after": "1"} if is_full else None
            self.send_error(engine_error(error.status, error.body, wait))
            return
        body = api_of(self.path).engine_error_body(error.status, error.body)
        if body is not error.body:
            lines = JSON_LINE + _without_content_lines(b"", lines)
        if is_full and b"retry-after:" not in lines:
            # Without it, some agents give up at once.
            lines += b"retry-after: 1\r\n"
        self.response.send_whole(error.status, lines, body)

    def summary(self) -> dict[str, str | int | float]:
        """For logs and spans. It holds nothing of the prompt."""
        route, routed = self.route, self.routed
        summary: dict[str, str | int | float] = {
            "outcome": self.outcome.value,
            "worker": self.worker,
            "attempts": routed.attempts if routed else 0,
            "tenant": route.tenant.encode(errors="replace").decode(),
            "prompt_tokens": route.prompt_tokens,
        }
        if routed and routed.first_token_at is not None:
            summary["ttft_ms"] = round((routed.first_token_at - route.arrived_at) * 1000, 1)
        return summary
