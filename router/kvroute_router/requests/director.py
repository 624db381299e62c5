"""From a client's body and headers to a worker, with every check on the way."""

import asyncio
import codecs
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from kvroute_router.base import bodies, forms
from kvroute_router.base.errors import ApiError
from kvroute_router.base.limits import MAX_BATCH_PROMPTS, MAX_MESSAGES, MIB
from kvroute_router.base.metrics import Outcome
from kvroute_router.base.prompt import MEDIA_TOKENS, Prompt, PromptError
from kvroute_router.base.refusals import NO_WORKER
from kvroute_router.engines import KeepsSalt
from kvroute_router.engines.dialect import refuse_client_transfers
from kvroute_router.models.pool import ModelPool
from kvroute_router.models.table import Backend, ModelTable
from kvroute_router.prompts.matcher import Job
from kvroute_router.prompts.request import RESPONSES, is_batch
from kvroute_router.recording.meter import RecordingMeter
from kvroute_router.recording.recorder import TraceRecorder
from kvroute_router.requests.allowed import check_models
from kvroute_router.requests.keys import Identity, Rates, bad_header, claimed_identity
from kvroute_router.requests.lengths import check_length
from kvroute_router.requests.paths import PATHS, Work
from kvroute_router.requests.sessions import session_of
from kvroute_router.requests.traits import describe, output_limit
from kvroute_router.requests.usage import Meter, Usage
from kvroute_router.routing.backends import BackendChooser, Offer
from kvroute_router.routing.request import RouteRequest
from kvroute_router.routing.routed import RoutedRequest

log = logging.getLogger(__name__)

_INLINE_DECODE_BYTES = 2 * MIB


class Elsewhere(NamedTuple):
    """Another pool to ask for a stored response whose holder is unknown."""

    pool: ModelPool
    request: RouteRequest
    # From the body that the first pool gets.
    changes: dict[str, Any]


class Prepared(NamedTuple):
    pool: ModelPool
    request: RouteRequest
    # The body as engines are to get it, decoded and as bytes.
    body: dict[str, Any]
    raw: bytes
    elsewhere: tuple[Elsewhere, ...] = ()


class Director:
    """Every front end calls `prepare`, then `route`, and reports to what that returns."""

    def __init__(self, table: ModelTable, recorder: TraceRecorder | None = None) -> None:
        self.table = table
        self._recorder = recorder
        self.usage = Usage()
        self._backends = BackendChooser()
        self._has_logged_failure = False

    async def prepare(
        self, path: str, raw: bytes, headers: Mapping[str, str], identity: Identity | None = None
    ) -> Prepared:
        """Raises ApiError. Takes no lease and counts nothing.

        `headers` must find lower-case names. An `identity` overrides the client's own claims.
        """
        if (work := PATHS.get(path)) is None:
            raise ApiError(404, "unknown_route", f"Expected one of {', '.join(PATHS)}.")
        route = RouteRequest(arrived_at=time.monotonic(), body_bytes=len(raw))
        _read_headers(route, headers, identity)
        if rates := identity.rates if identity else None:
            self.usage.limits.check(rates, 0, route.arrived_at)
        raw = raw.removeprefix(codecs.BOM_UTF8)
        if work is Work.TRANSCRIBE:
            body = forms.decode(raw, headers.get("content-type", ""))
        elif len(raw) <= _INLINE_DECODE_BYTES:
            body = bodies.decode(raw)
        else:
            body = await asyncio.to_thread(bodies.decode, raw)
        _check_counts(path, body)
        refuse_client_transfers(body)
        changes = {} if work is Work.COUNT else _deliberate_changes(body)
        route.model = _text(body, "model") or None
        route.cache_salt = identity.salt if identity else None
        if path == RESPONSES:
            route.previous_response_id = _text(body, "previous_response_id")
        # A key for the router is no business of the engines'.
        authorization = None if identity else headers.get("authorization")
        backends = self.table.resolve(route.model, route.previous_response_id, route.arrived_at)
        if identity is not None and identity.models is not None:
            backends = check_models(identity, route.model, body, backends)
        prepare_for = partial(self._prepare_for, path, raw, authorization, rates)
        if len(backends) == 1:
            return await prepare_for(backends[0], route, body, changes)
        ways, offers, refusals = [], [], []
        # Each pool has its own tokenizer, template and name for the model.
        for each in backends:
            try:
                way = await prepare_for(
                    each, replace(route, failed_workers=set()), {**body}, {**changes}
                )
            except ApiError as refusal:
                refusals.append(refusal.with_traceback(None))
            else:
                ways.append(way)
                offers.append(Offer(each.pool.core, way.request, each.weight))
        if not ways:
            raise refusals[0]
        chosen = ways.pop(self._backends.choose(offers, time.monotonic()))
        if route.previous_response_id is None:
            return chosen
        others = (_after(chosen, way) for way in ways if _can_answer(way.pool))
        return chosen._replace(elsewhere=tuple(others))

    async def _prepare_for(
        self,
        path: str,
        raw: bytes,
        authorization: str | None,
        rates: Rates | None,
        backend: Backend,
        route: RouteRequest,
        body: dict[str, Any],
        changes: dict[str, Any],
    ) -> Prepared:
        pool, model, _ = backend
        if model != route.model:
            body["model"] = changes["model"] = model
        groups = pool.core.fleet.groups
        spokesman = groups.spokesman(model)
        dialect, route.engine = pool.dialect(spokesman), spokesman.engine if spokesman else None
        names, key_salt = pool.core.fleet.model_names, route.cache_salt or ""
        route.model, route.cache_salt, edits = dialect.edit_request(path, body, names, key_salt)
        changes.update(edits)
        if refusal := pool.core.check_model(route.model):
            raise ApiError.of(refusal)
        if route.cache_salt:
            route.need = KeepsSalt(path, pool.prompts.model_type)
            # In a rollout, only the workers of one release may. With none yet, any might come.
            if keeper := groups.spokesman(route.model, route.engine, route.need) or spokesman:
                dialect = pool.dialect(keeper)
                if refused := dialect.salt_refusal(path, pool.prompts.model_type):
                    raise refused
        if changes:
            raw = bodies.edit(raw, changes)
            body = {name: v for name, v in (body | changes).items() if v is not bodies.REMOVE}
        route.follows_rank = dialect.follows_rank(path)
        route.is_streaming = body.get("stream") is True
        work = PATHS[path]
        used = None if work is Work.COUNT else route.model or pool.base_model or ""
        most_output = (output_limit(body) or math.inf) if rates and work is Work.GENERATE else 0
        route.meter = Meter(self.usage, route.tenant, used, rates, most_output)
        if work is not Work.GENERATE:
            route.by_load = True
            # With no worker at all, it waits for one like any other request.
            route.is_lookup = work is Work.COUNT and spokesman is not None
            describe(route, path, body, raw)
            if work is not Work.POOL:
                # The size of such a body says nothing about the tokens that it will take.
                route.prompts = [Prompt(b"", 0 if work is Work.COUNT else MEDIA_TOKENS, False)]
            return Prepared(pool, route, body, raw)
        route.may_split = dialect.may_split(path, body)
        try:
            await check_length(body, len(raw), pool.core.fleet)
            job = Job(path, body, raw, dialect, authorization, route.priority)
            route.prompts, route.matching, route.fallback_reason = await pool.matcher.match(job)
        except PromptError as error:
            route.fallback_reason = error.reason
        except Exception as error:
            route.fallback_reason = "tokenizer_failed"
            if not self._has_logged_failure:
                self._has_logged_failure = True
                # Its message could quote the prompt.
                log.error("tokenizing raised %s; such requests go by load", type(error).__name__)
        describe(route, path, body, raw)
        return Prepared(pool, route, body, raw)

    def prepare_lookup(self, response_id: str) -> Prepared:
        """For reading or cancelling a stored response."""
        now = time.monotonic()
        request = RouteRequest(
            arrived_at=now,
            by_load=True,
            is_streaming=False,
            previous_response_id=response_id,
            is_lookup=True,
        )
        holder = self.table.holder_of(response_id, now)
        pools = [holder] if holder else [p for p in self.table.pools.values() if _can_answer(p)]
        if not pools:
            raise ApiError.of(NO_WORKER)
        others = (Elsewhere(pool, replace(request, failed_workers=set()), {}) for pool in pools[1:])
        return Prepared(pools[0], request, {}, b"", tuple(others))

    async def route(self, pool: ModelPool, request: RouteRequest) -> RoutedRequest:
        """Waits for a lease, or raises ApiError. If cancelled, it leaves nothing behind."""
        decided = asyncio.get_running_loop().create_future()

        def on_decision(routed: RoutedRequest) -> None:
            if not decided.done():
                decided.set_result(None)
            pool.link.on_choice()

        if (meter := request.meter) is not None and meter.has_limits:
            try:
                await meter.admit(request.prompt_tokens)
            except ApiError as error:
                pool.core.metrics.count_refusal(error.status, error.code)
                raise
        if self._recorder is not None and meter is not None and not request.by_load:
            adapter = (
                request.model if pool.core.fleet.model_names.get(request.model or "") else None
            )
            request.meter = RecordingMeter(
                self._recorder, meter, request, pool.settings.pool, adapter
            )
        routed = pool.core.submit(request, time.monotonic(), on_decision)
        pool.on_submitted(routed)
        pool.core.metrics.routing.observe(time.monotonic() - request.arrived_at)
        try:
            await decided
        except asyncio.CancelledError:
            routed.end(Outcome.CANCELLED, time.monotonic())
            raise
        if routed.refusal is not None:
            if meter is not None:
                meter.close(0, time.monotonic())
            raise ApiError.of(routed.refusal)
        return routed


def _after(first: Prepared, way: Prepared) -> Elsewhere:
    if isinstance(meter := way.request.meter, Meter):
        meter.skip_admission(way.request.arrived_at)
    body = dict.fromkeys(first.body, bodies.REMOVE) | way.body
    changes = {name: v for name, v in body.items() if v != first.body.get(name, bodies.REMOVE)}
    return Elsewhere(way.pool, way.request, changes)


def _can_answer(pool: ModelPool) -> bool:
    """A draining worker counts, since it still answers for the responses that it keeps."""
    return any(not worker.is_down for worker in pool.core.fleet.workers.values())


def _read_headers(route: RouteRequest, headers: Mapping[str, str], key: Identity | None) -> None:
    sender = key or claimed_identity(headers)
    route.tenant, route.priority = sender.tenant, sender.priority
    route.session_id = session_of(headers, route.tenant)
    if tokens := headers.get("x-kvroute-expected-tokens"):
        if not (tokens.isascii() and tokens.isdigit() and len(tokens) <= 9):
            raise bad_header("x-kvroute-expected-tokens", "a whole number of tokens")
        route.expected_tokens = int(tokens)


def _text(body: dict[str, Any], name: str) -> str | None:
    value = body.get(name)
    if value is not None and not isinstance(value, str):
        raise ApiError(400, "invalid_field", f"'{name}' must be a string.")
    return value


def _check_counts(path: str, body: dict[str, Any]) -> None:
    messages = body.get("input" if path == RESPONSES else "messages")
    if isinstance(messages, list) and len(messages) > MAX_MESSAGES:
        raise ApiError(400, "too_many_messages", f"The limit is {MAX_MESSAGES} messages.")
    if is_batch(prompts := body.get("prompt")) and len(prompts or ()) > MAX_BATCH_PROMPTS:
        raise ApiError(400, "too_many_prompts", f"The limit is {MAX_BATCH_PROMPTS} prompts.")


def _deliberate_changes(body: dict[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    # With this, vLLM announces its hits as new copies, which it then never removes.
    if isinstance(extra := body.get("vllm_xargs"), dict) and "kv_cache_report_mode" in extra:
        changes["vllm_xargs"] = {k: v for k, v in extra.items() if k != "kv_cache_report_mode"}
    return changes
