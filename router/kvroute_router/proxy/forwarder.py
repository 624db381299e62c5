"""Sees a request through: a lease, an attempt, and more attempts while they are safe."""

import asyncio
import logging
import time

from kvroute_router.base import bodies
from kvroute_router.base.errors import ApiError, EngineError, EngineFailure
from kvroute_router.base.metrics import Outcome
from kvroute_router.base.prompt import Prompt, PromptError
from kvroute_router.base.refusals import Refusal
from kvroute_router.prompts.service import PromptService
from kvroute_router.proxy.call import Call
from kvroute_router.proxy.continuation import Transcript
from kvroute_router.proxy.upstream.exchange import Upstreams
from kvroute_router.proxy.upstream.handoff import PrefillFailure, hand_off
from kvroute_router.proxy.upstream.relay import Relay
from kvroute_router.requests.acquire import acquire
from kvroute_router.routing.core import Assignment, RoutingCore
from kvroute_router.routing.lease import Lease

log = logging.getLogger(__name__)

# After timeouts and server errors, retries add at most this share to the load, beyond a burst.
RETRY_SHARE = 0.2
RETRY_BURST = 100.0


class Forwarder:
    def __init__(
        self, upstreams: Upstreams, core: RoutingCore, prompt_service: PromptService
    ) -> None:
        self._upstreams = upstreams
        self._core = core
        self._prompt_service = prompt_service
        self._max_retries = upstreams.settings.max_retries
        self._spare_retries = RETRY_BURST

    async def forward(self, call: Call) -> None:
        """Answers the client, and ends every lease. The dispatcher or a lease counts the call."""
        self._spare_retries = min(RETRY_BURST, self._spare_retries + RETRY_SHARE)
        failure = None
        while True:
            decision = await acquire(self._core, call.route)
            if isinstance(decision, Refusal):
                if failure is not None:
                    return call.send_failure(failure)
                return call.send_error(ApiError.of(decision))
            failure = await self._attempt(call, decision)
            if failure is None:
                return None

    async def _attempt(self, call: Call, assignment: Assignment) -> EngineFailure | None:
        """Returns the failure if another attempt should follow."""
        lease, prefill = assignment
        call.attempts += 1
        call.worker = lease.worker.id
        relay = Relay(self._upstreams, call, lease)
        outcome, culprit = Outcome.FAILED, None
        try:
            try:
                await (hand_off(self._upstreams, prefill, relay) if prefill else relay.run({}))
            finally:
                relay.report_output()
            outcome = relay.outcome
            culprit = lease if outcome is Outcome.FAILED else None
        except EngineFailure as error:
            failure = error.cause if isinstance(error, PrefillFailure) else error
            culprit = self._assign_blame(call, assignment, error)
            log.warning("worker %s %s", (culprit or lease).worker.id, failure)
            if not await self._prepare_retry(call, lease, failure):
                call.send_failure(failure)
            elif call.response.ended:
                outcome = Outcome.OK
            else:
                outcome = Outcome.RETRIED
                return failure
        except ApiError as error:
            call.send_error(error)
        except asyncio.CancelledError:
            # Many clients hang up at the end marker, without waiting for the end of the body.
            is_whole = call.response.ended or relay.has_sent_end_marker
            outcome = relay.outcome if is_whole else Outcome.CANCELLED
            raise
        finally:
            now = time.monotonic()
            if prefill is not None:
                is_culprit = prefill is culprit
                prefill.end(Outcome.FAILED if is_culprit else Outcome.CANCELLED, now, is_culprit)
            lease.end(outcome, now, worker_failed=lease is culprit)
            call.outcome = outcome
        return None

    def _assign_blame(
        self, call: Call, assignment: Assignment, error: EngineFailure
    ) -> Lease | None:
        """The lease whose worker failed, if that is clear. May rule out another hand-off."""
        lease, prefill = assignment
        if prefill is None:
            return lease
        if isinstance(error, PrefillFailure):
            if lease.worker.can_serve_alone and call.attempts == self._max_retries:
                call.route.may_split = False
            return prefill
        if isinstance(error, EngineError) and lease.prefilled_at is None:
            # The transfer failed, through either side's fault.
            call.route.may_split = not lease.worker.can_serve_alone
            if lease.worker.can_serve_alone or not prefill.is_ended:
                call.route.failed_workers.add(prefill.worker.id)
                return None
        return lease

    async def _prepare_retry(self, call: Call, lease: Lease, failure: EngineFailure) -> bool:
        """Whether the request can go on. That may take no more than ending its stream."""
        if call.attempts > self._max_retries or (call.response.status and not call.is_stream):
            return False
        if call.sent_events and call.transcript is None:
            return False
        if failure.suggests_overload:
            if self._spare_retries < 1:
                return False
            self._spare_retries -= 1
        if call.sent_events and call.transcript is not None:
            return await self._prepare_continuation(call, call.transcript, lease)
        return True

    async def _prepare_continuation(self, call: Call, transcript: Transcript, lease: Lease) -> bool:
        transcript.catch_up()
        if not transcript.is_plain:
            return False
        body = bodies.decode(call.upload.body)
        text_ids = await self._token_ids(transcript.text, lease)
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

    async def _token_ids(self, text: str, lease: Lease) -> list[int] | None:
        if not text:
            return []
        try:
            return await self._prompt_service.text_ids(lease.request.model, text)
        except PromptError:
            return None
