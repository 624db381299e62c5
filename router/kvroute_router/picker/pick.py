"""One request, which is one gRPC stream from the gateway. Its lease ends when the stream does."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

import grpc
import msgspec

from kvroute_common import logs
from kvroute_common.engine_keys import REFUSED_STATUSES, EngineKeys
from kvroute_common.hosts import host_port
from kvroute_router.base import bodies
from kvroute_router.base.body_budget import BodyBudget
from kvroute_router.base.errors import ApiError
from kvroute_router.base.metrics import Outcome
from kvroute_router.base.refusals import NO_WORKER
from kvroute_router.base.uploads import Upload
from kvroute_router.engines import dialect_of
from kvroute_router.picker import messages
from kvroute_router.picker.messages import Message
from kvroute_router.picker.reply import Reply
from kvroute_router.prompts.request import RESPONSES
from kvroute_router.requests import routes
from kvroute_router.requests.apis import api_of
from kvroute_router.requests.director import Director, Prepared
from kvroute_router.requests.keys import ApiKeys, Identity, claimed_identity
from kvroute_router.requests.models import describe_models
from kvroute_router.requests.paths import PATHS
from kvroute_router.requests.usage import asking_for_usage
from kvroute_router.routing.lease import Lease
from kvroute_router.routing.routed import RoutedRequest
from kvroute_router.workers.worker import Worker

Stream = grpc.aio.ServicerContext


@dataclass(frozen=True)
class Picker:
    """What every request needs. `keys` gives the clients' current keys, if there are any."""

    director: Director
    budget: BodyBudget
    keys: Callable[[], ApiKeys | None]
    engine_keys: EngineKeys

    async def process(self, _: object, stream: "Stream[Message, Message]") -> None:
        await Pick(self, stream).run()


class _HungUpError(Exception):
    """The gateway has ended the stream."""


class Pick:
    def __init__(self, picker: Picker, stream: "Stream[Message, Message]") -> None:
        self._picker, self._stream = picker, stream
        self._director = picker.director
        self._headers: dict[str, str] = {}
        self._path = ""
        self._has_body = self._has_trailers = self._is_stored = self._hides_usage = False
        self._engine_key: str | None = None

    async def run(self) -> None:
        try:
            with Upload(self._picker.budget) as upload:
                first = await self._read()
                if prepared := await self._receive(first, upload):
                    routed = await self._route(prepared, messages.read_subset(first))
                    # The request may run for minutes.
                    del prepared
                    await self._follow(routed, upload, first)
        except ApiError as error:
            body = api_of(self._path).error_body(error)
            await self._stream.write(messages.immediate(error.status, error.headers, body))
        except _HungUpError:
            return

    async def _read(self) -> Message:
        message = await self._stream.read()
        if message is grpc.aio.EOF:
            raise _HungUpError
        return message

    async def _receive(self, first: Message, upload: Upload) -> Prepared | None:
        """Reads and checks the request. Returns None if the picker has answered it itself."""
        headers = self._headers = messages.read_headers(first.request_headers)
        path = self._path = headers.get(":path", "").partition("?")[0]
        logs.request_id.set(headers.get("x-request-id", "")[:128])
        try:
            _check_modes(first)
            routes.check_route(headers.get(":method", ""), path)
            keys = self._picker.keys()
            identity = None if keys is None else keys.identify(routes.presented_key(headers))
            if path.startswith(routes.MODELS):
                name = unquote(path[len(routes.MODELS) + 1 :])
                listing = msgspec.json.encode(describe_models(self._director.table, name, identity))
                await self._stream.write(messages.immediate(200, {}, listing))
                return None
            if not first.request_headers.end_of_stream:
                await self._read_body(upload, identity)
            if path in PATHS:
                prepared = await self._director.prepare(path, upload.body, headers, identity)
            else:
                prepared = self._director.prepare_lookup(path.split("/")[3])
        except ApiError as error:
            self._director.table.metrics.count_refusal(error.status, error.code)
            raise
        asking = asking_for_usage(path, prepared.body, prepared.raw)
        self._hides_usage = asking is not None and messages.shows_reply_body(first)
        self._is_stored = path == RESPONSES and prepared.body.get("store") is not False
        upload.body = asking if asking and self._hides_usage else prepared.raw
        return prepared

    async def _read_body(self, upload: Upload, identity: Identity | None) -> None:
        routes.check_encoding(self._headers)
        sender = identity or claimed_identity(self._headers)
        upload.owner, upload.priority = sender.tenant, sender.priority
        self._has_body, received = True, bytearray()
        while True:
            message = await self._read()
            data, upload.arriving_at = message.request_body.body, time.monotonic()
            upload.take(len(data), len(received) + len(data), upload.arriving_at)
            received += data
            self._has_trailers = message.HasField("request_trailers")
            if message.request_body.end_of_stream or self._has_trailers:
                upload.body, upload.arriving_at = bytes(received), None
                return

    async def _route(self, prepared: Prepared, subset: frozenset[str] | None) -> RoutedRequest:
        pool, request = prepared.pool, prepared.request
        # A gateway sends a request to one worker.
        request.may_split = False
        if subset is None:
            return await self._director.route(pool, request)
        workers = pool.core.fleet.workers
        request.failed_workers = {name for name in workers if not _is_in(workers[name], subset)}
        if len(request.failed_workers) < len(workers):
            routed = await self._director.route(pool, request)
            # It may have been given a worker that joined while it was held.
            if routed.lease and _is_in(routed.lease.worker, subset):
                return routed
            routed.end(Outcome.CANCELLED, time.monotonic())
        pool.core.metrics.count_refusal(NO_WORKER.status, NO_WORKER.code)
        raise ApiError.of(NO_WORKER)

    async def _follow(self, routed: RoutedRequest, upload: Upload, first: Message) -> None:
        lease = routed.lease
        assert lease is not None
        reply = Reply(routed, lease, self._is_stored, self._hides_usage)
        try:
            await self._send_choice(lease, upload.body)
            routed.sent(lease, time.monotonic())
            routed.request.forget_tokens()
            upload.release()
            await self._echo_reply(lease, reply, messages.shows_reply_body(first))
        finally:
            reply.end(is_whole=False, now=time.monotonic())

    async def _send_choice(self, lease: Lease, body: bytes) -> None:
        address, added, withheld = _address(lease.worker), {}, [*routes.WITHHELD_HEADERS]
        if self._picker.engine_keys or self._picker.keys() is not None:
            withheld += routes.KEY_HEADERS
        if self._picker.engine_keys:
            self._engine_key = self._picker.engine_keys.first(address)
            added["authorization"] = f"Bearer {self._engine_key}"
        dialect = dialect_of(lease.worker.engine)
        if lease.pinned_rank is not None and dialect.facts.pins_ranks:
            added[dialect.facts.rank_header] = str(lease.pinned_rank)
            body = body and bodies.edit(body, dialect.pin_rank(lease.pinned_rank)[1])
        if "content-length" in self._headers:
            added["content-length"] = str(len(body))
        await self._stream.write(messages.choice(address, added, self._headers.keys() & withheld))
        if self._has_body:
            for piece in messages.pieces("request_body", body, not self._has_trailers):
                await self._stream.write(piece)
        if self._has_trailers:
            await self._stream.write(messages.trailers("request_trailers"))

    async def _echo_reply(self, lease: Lease, reply: Reply, shows_body: bool) -> None:
        """Until the gateway hangs up: if we did so first, it could drop the reply's last parts.

        Any other message is skipped. Envoy may send the last part of a large request twice.
        """
        while True:
            message, stream = await self._read(), self._stream
            kind, now = message.WhichOneof("kind"), time.monotonic()
            if kind == "response_body":
                data, is_last = message.response_body.body, message.response_body.end_of_stream
                data = reply.on_body(data, is_last, now)
                if is_last:
                    reply.end(is_whole=True, now=now)
                for piece in messages.pieces(kind, data, is_last) if data or is_last else ():
                    await stream.write(piece)
            elif kind == "response_headers":
                headers = messages.read_headers(message.response_headers)
                status = int(headers[":status"])
                reply.on_head(status, headers.get("content-type", "") if shows_body else "", now)
                if message.response_headers.end_of_stream or not shows_body:
                    reply.end(is_whole=True, now=now)
                if self._engine_key and status in REFUSED_STATUSES:
                    self._picker.engine_keys.another(_address(lease.worker), [self._engine_key])
                await stream.write(
                    messages.reply_head({"x-kvroute-worker": routes.worker_header(lease.worker.id)})
                )
            elif kind == "response_trailers":
                reply.end(is_whole=True, now=now)
                await stream.write(messages.trailers(kind))


def _check_modes(first: Message) -> None:
    if not messages.has_usable_modes(first):
        message = "The gateway must send the picker headers, and bodies as FULL_DUPLEX_STREAMED."
        raise ApiError(500, "gateway_misconfigured", message)


def _address(worker: Worker) -> str:
    url = urlsplit(worker.url)
    return host_port(url.hostname or "", url.port or (443 if url.scheme == "https" else 80))


def _is_in(worker: Worker, subset: frozenset[str]) -> bool:
    return _address(worker) in subset or urlsplit(worker.url).hostname in subset
