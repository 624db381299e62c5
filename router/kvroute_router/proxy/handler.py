"""The routes of the public port. Nothing else reaches an engine."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec
from aiohttp import HttpVersion11, web

from kvroute_common import logs
from kvroute_router.base.body_budget import BodyBudget
from kvroute_router.base.errors import ApiError
from kvroute_router.base.metrics import Outcome
from kvroute_router.base.uploads import Upload
from kvroute_router.engines import dialect_of
from kvroute_router.models.pool import ModelPool
from kvroute_router.prompts.request import CHAT, RESPONSES
from kvroute_router.proxy import headers
from kvroute_router.proxy.call import Call
from kvroute_router.proxy.continuation import Transcript, can_continue
from kvroute_router.proxy.cors import Cors
from kvroute_router.proxy.credentials import Credentials
from kvroute_router.proxy.forwarder import Forwarder
from kvroute_router.proxy.response import Response
from kvroute_router.proxy.upstream.exchange import Upstreams
from kvroute_router.requests.director import Director
from kvroute_router.requests.keys import Identity, claimed_identity
from kvroute_router.requests.models import describe_models
from kvroute_router.requests.paths import PATHS
from kvroute_router.requests.routes import MODELS, check_encoding, check_route, presented_key
from kvroute_router.requests.usage import asking_for_usage
from kvroute_router.routing.request import RouteRequest

if TYPE_CHECKING:
    from kvroute_router.proxy.tracing import Tracing

access_log = logging.getLogger("kvroute_router.access")

HEALTH_PATHS = ("/", "/health")


class Handler:
    def __init__(
        self,
        upstreams: Upstreams,
        credentials: Credentials,
        director: Director,
        budget: BodyBudget,
        is_ready: Callable[[], bool],
        tracing: "Tracing | None",
    ) -> None:
        self._tracing = tracing
        self._budget = budget
        self._is_ready = is_ready
        origins = upstreams.settings.cors_origins
        self._cors = Cors(origins.split(",")) if origins else None
        self._settings = settings = upstreams.settings
        self._keys = credentials.keys
        self._director = director
        self._forwarder = Forwarder(upstreams, director)
        self._not_to_engine = headers.NOT_TO_ENGINE
        if settings.engine_keys or self._keys:
            self._not_to_engine |= headers.CREDENTIALS

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        request_id = headers.request_id(request.headers.get("x-request-id"))
        logs.request_id.set(request_id)
        call = Call(
            method=request.method,
            path=request.rel_url.raw_path,
            query=request.rel_url.raw_query_string,
            header_lines=b"x-request-id: %b\r\n" % request_id.encode(),
            upload=Upload(self._budget),
            route=RouteRequest(arrived_at=time.monotonic()),
            response=Response(
                request, request_id, self._cors.lines(request.headers) if self._cors else b""
            ),
        )
        started_at, span, not_to_engine = call.route.arrived_at, None, self._not_to_engine
        if self._tracing is not None and call.path in PATHS:
            span = self._tracing.start("POST", call.path, request.headers)
            if span.traceparent:
                call.header_lines += f"traceparent: {span.traceparent}\r\n".encode()
                not_to_engine |= {b"traceparent"}
        call.header_lines += headers.copy(request.raw_headers, not_to_engine)
        try:
            with call.upload:
                if pool := await self._receive(request, call):
                    await self._forwarder.forward(call, pool)
        except ApiError as displaced:
            self._director.table.metrics.count_own_error(displaced.status, displaced.code)
            call.send_error(displaced)
        finally:
            if span is not None:
                span.end(call.response.status, call.outcome is Outcome.FAILED, call.summary())
            if self._settings.access_log:
                _log_access(request, call, started_at)
        return call.response.close()

    async def _receive(self, request: web.BaseRequest, call: Call) -> ModelPool | None:
        """Reads and checks the request. Returns None if the router has answered it itself."""
        connection, metrics = call.response.connection, self._director.table.metrics
        connection.begin_request()
        try:
            try:
                # A client that sends requests and reads no replies must not pile them up here.
                if connection.writing_paused:
                    await request.writer.drain()
                if call.method != "POST" and (own := self._keyless_answer(request, call)):
                    call.response.send_whole(*own)
                    call.outcome = Outcome.OK
                    return None
                check_route(call.method, call.path)
                identity = self._identify(request)
                await _read_body(request, call.upload, identity)
            finally:
                connection.begin_answer()
            if call.path.startswith(MODELS):
                name = request.path[len(MODELS) + 1 :]
                listing = describe_models(self._director.table, name, identity)
                call.response.send_whole(200, headers.JSON_LINE, msgspec.json.encode(listing))
                call.outcome = Outcome.OK
                return None
            return await self._prepare(request, call, identity)
        except ApiError as error:
            metrics.count_refusal(error.status, error.code)
            call.send_error(error)
            return None
        except BaseException:
            metrics.phases["both"].outcomes[Outcome.CANCELLED].inc()
            raise

    async def _prepare(
        self, request: web.BaseRequest, call: Call, identity: Identity | None
    ) -> ModelPool:
        if call.path in PATHS:
            raw = call.upload.body
            prepared = await self._director.prepare(call.path, raw, request.headers, identity)
        else:
            call.upload.release()
            prepared = self._director.prepare_lookup(call.path.split("/")[3])
        call.elsewhere = prepared.elsewhere
        asking = asking_for_usage(call.path, prepared.body, prepared.raw)
        call.route, call.upload.body = prepared.request, asking or prepared.raw
        call.hides_usage = asking is not None
        if self._director.table.only is None:
            # One model's queue must leave room for another's requests.
            call.upload.owner = (call.route.tenant, prepared.pool)
        call.is_stored = call.path == RESPONSES and prepared.body.get("store") is not False
        may_continue = self._settings.continue_streams and call.route.is_streaming
        if may_continue and call.path == CHAT:
            may_continue = dialect_of(
                call.route.engine or prepared.pool.settings.engine
            ).continues_chats
        if may_continue and can_continue(call.path, prepared.body):
            call.transcript = Transcript()
        return prepared.pool

    def _keyless_answer(
        self, request: web.BaseRequest, call: Call
    ) -> tuple[int, bytes, bytes] | None:
        """For load balancers and for browsers' preflights, which have no key to send."""
        if call.path in HEALTH_PATHS and call.method in ("GET", "HEAD"):
            is_ready = self._is_ready() and not call.response.connection.listener.draining
            return (
                200 if is_ready else 503,
                headers.JSON_LINE,
                msgspec.json.encode({"ready": is_ready}),
            )
        if call.method == "OPTIONS" and self._cors is not None:
            if lines := self._cors.preflight_lines(request.headers):
                return 200, lines, b""
            raise ApiError(403, "origin_not_allowed", "This origin is not in --cors-origins.")
        return None

    def _identify(self, request: web.BaseRequest) -> Identity | None:
        if self._keys is None:
            return None
        return self._keys.value.identify(presented_key(request.headers))


async def _read_body(request: web.BaseRequest, upload: Upload, identity: Identity | None) -> None:
    check_encoding(request.headers)
    sender = identity or claimed_identity(request.headers)
    upload.owner, upload.priority = sender.tenant, sender.priority
    if not request.content.is_eof():
        upload.check_room(request.content_length or 0, time.monotonic())
        expects = request.headers.get("Expect", "").lower() == "100-continue"
        if expects and request.version == HttpVersion11:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    await upload.read(request)


def _log_access(request: web.BaseRequest, call: Call, started_at: float) -> None:
    fields = {
        "client": request.remote,
        "method": call.method,
        "path": call.path[:200],
        "status": call.response.status,
        **call.summary(),
        "duration_ms": round((time.monotonic() - started_at) * 1000, 1),
    }
    access_log.info("request", extra={"fields": fields})
