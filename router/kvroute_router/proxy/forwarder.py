"""Sees a request through: a lease, an attempt, and more attempts while they are safe."""

import asyncio
import logging
import time

from kvroute_router.base import bodies
from kvroute_router.base.errors import ApiError, EngineError, EngineFailure
from kvroute_router.base.faults import Fault
from kvroute_router.base.metrics import Outcome
from kvroute_router.base.prompt import Prompt, PromptError
from kvroute_router.models.pool import ModelPool
from kvroute_router.proxy.call import Call
from kvroute_router.proxy.continuation import Transcript
from kvroute_router.proxy.upstream.exchange import Upstreams
from kvroute_router.proxy.upstream.handoff import PrefillFailure, hand_off
from kvroute_router.proxy.upstream.relay import Relay
from kvroute_router.requests.director import Director
from kvroute_router.routing.lease import Lease
from kvroute_router.routing.routed import RoutedRequest

log = logging.getLogger(__name__)


class Forwarder:
    def __init__(self, upstreams: Upstreams, director: Director) -> None:
        self._upstreams = upstreams
        self._director = director
        self._max_retries = upstreams.settings.max_retries

    async def forward(self, call: Call, pool: ModelPool) -> None:
        """Answers the client, and ends the routed request."""
        if call.route.is_streaming:
            call.quiet_since = call.route.arrived_at
            self._upstreams.streams.add(call)
        try:
            await self._serve(call, pool)
            for other in call.elsewhere:
                if call.failure is None or not call.route.is_miss(call.failure.fault):
                    break
                call.route, call.changes, call.failure = other.request, other.changes, None
                await self._serve(call, other.pool)
            if call.failure is not None:
                call.send_failure(call.failure)
        except ApiError as error:
            call.send_error(error)
        finally:
            self._upstreams.streams.discard(call)

    async def _serve(self, call: Call, pool: ModelPool) -> None:
        """If the pool cannot, the call is left with its `failure` unsent."""
        routed = call.routed = await self._director.route(pool, call.route)
        try:
            while await self._attempt(call, routed, pool):
                pass
        except ApiError as error:
            pool.core.metrics.count_own_error(error.status, error.code)
            raise
        finally:
            routed.end(call.outcome, time.monotonic())

    async def _attempt(self, call: Call, routed: RoutedRequest, pool: ModelPool) -> bool:
        """Sets the call's outcome. Returns whether another attempt follows."""
        lease, prefill = routed.lease, routed.prefill
        assert lease is not None
        call.worker, call.outcome = lease.worker.id, Outcome.FAILED
        relay = Relay(self._upstreams, call, routed, lease)
        try:
            try:
                await (hand_off(self._upstreams, prefill, relay) if prefill else relay.run({}))
            finally:
                call.upload.keep()
                relay.report_output()
        except EngineFailure as error:
            return await self._recover(call, routed, lease, pool, error)
        except asyncio.CancelledError:
            # Many clients hang up at the end marker, without waiting for the end of the body.
            is_whole = call.response.ended or relay.has_sent_end_marker
            call.outcome = Outcome.OK if is_whole else Outcome.CANCELLED
            raise
        call.outcome, call.failure = Outcome.OK, None
        return False

    async def _recover(
        self, call: Call, routed: RoutedRequest, lease: Lease, pool: ModelPool, error: EngineFailure
    ) -> bool:
        failure = error.cause if isinstance(error, PrefillFailure) else error
        culprit, fault = self._culprit(routed, lease, error), failure.fault
        is_routine = fault.is_refusal or fault is Fault.FULL
        level = logging.DEBUG if is_routine else logging.WARNING
        log.log(level, "worker %s %s", (culprit or lease).worker.id, failure)
        is_miss = call.route.is_miss(fault)
        has_retries = is_miss or routed.attempts - routed.misses <= self._max_retries
        may_retry = has_retries and await self._prepare_retry(call, pool)
        if may_retry and call.response.ended:
            call.outcome, call.failure = Outcome.OK, None
            return False
        # A 400 says more than a second worker's outage, and that outage more than another's miss.
        earlier = call.failure
        if earlier is None or not (
            is_miss or (earlier.fault is Fault.INVALID and fault is not Fault.INVALID)
        ):
            call.failure = failure.with_traceback(None)
        return routed.fail(culprit, may_retry, time.monotonic(), fault)

    def _culprit(self, routed: RoutedRequest, lease: Lease, error: EngineFailure) -> Lease | None:
        """The lease whose worker failed, if that is clear. May rule out another hand-off."""
        prefill, request = routed.prefill, routed.request
        if prefill is None:
            return lease
        if isinstance(error, PrefillFailure):
            if lease.worker.can_serve_alone and routed.attempts == self._max_retries:
                request.may_split = False
            return prefill
        is_error = isinstance(error, EngineError) and error.status >= 500
        if is_error and error.fault is not Fault.FULL and lease.prefilled_at is None:
            # The transfer failed, through either side's fault.
            request.may_split = not lease.worker.can_serve_alone
            if lease.worker.can_serve_alone or not prefill.is_ended:
                request.failed_workers.add(prefill.worker.id)
                return None
        return lease

    async def _prepare_retry(self, call: Call, pool: ModelPool) -> bool:
        """Whether the request can go on. That may take no more than ending its stream."""
        if call.response.ended or (call.response.status and not call.is_stream):
            return False
        if call.upload.lost or (call.sent_events and call.transcript is None):
            return False
        if call.sent_events and call.transcript is not None:
            return await self._prepare_continuation(call, call.transcript, pool)
        return True

    async def _prepare_continuation(
        self, call: Call, transcript: Transcript, pool: ModelPool
    ) -> bool:
        transcript.catch_up()
        if not transcript.is_plain:
            return False
        body = bodies.decode(call.upload.body)
        text_ids = await self._token_ids(transcript.text, call.route.model, pool)
        if text_ids is None and isinstance(body.get("prompt"), list):
            return False
        changes = None if transcript.finished else transcript.remainder(call.path, body, text_ids)
        if changes is None:
            call.response.send(transcript.ending(), last=True)
        else:
            call.changes = changes
            # The next engine's prompt is longer, so its usage says nothing about our tokenizer.
            call.route.prompts = [Prompt(p.tokens, p.length, False) for p in call.route.prompts]
        return True

    async def _token_ids(self, text: str, model: str | None, pool: ModelPool) -> list[int] | None:
        if not text:
            return []
        try:
            return await pool.prompts.text_ids(model, text)
        except PromptError:
            return None
