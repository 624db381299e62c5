"""`/route` explains a choice. `/reservations` makes one, for a gateway that proxies by itself."""

import codecs
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import numpy as np
from aiohttp import web

from kvroute_common.wire import MALFORMED
from kvroute_router.admin.pages import json_response
from kvroute_router.admin.reservations import Reservations
from kvroute_router.base import bodies
from kvroute_router.base.body_budget import BodyBudget
from kvroute_router.base.errors import ApiError
from kvroute_router.base.metrics import Outcome
from kvroute_router.base.refusals import Refusal
from kvroute_router.base.uploads import Upload
from kvroute_router.prompts.request import CHAT, COMPLETIONS
from kvroute_router.requests.director import Director, Prepared
from kvroute_router.requests.keys import claimed_identity
from kvroute_router.routing.chooser import Choice
from kvroute_router.routing.policies import total
from kvroute_router.routing.routed import RoutedRequest

Answer = Callable[[web.Request], Awaitable[dict[str, Any]]]
Handler = Callable[[web.Request], Awaitable[web.Response]]

_TOO_MANY = Refusal(429, "too_many_reservations", "Free some reservations first.", 1)
_FINAL_OUTCOMES = [outcome.value for outcome in Outcome if outcome is not Outcome.RETRIED]
_NULL = msgspec.Raw(b"null")
_LIST_OF_NUMBERS = re.compile(rb"\[[\[\s]*[\d\]]")


class DecisionApi:
    def __init__(self, director: Director, reservations: Reservations, budget: BodyBudget) -> None:
        self._budget = budget
        self._director = director
        self._reservations = reservations

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/route", _as_json(self._route)),
            web.post("/reservations", _as_json(self._reserve)),
            web.post("/reservations/{name}/first-token", _as_json(self._first_token)),
            web.post("/reservations/{name}/renew", _as_json(self._renew)),
            web.delete("/reservations/{name}", _as_json(self._free)),
        ]

    async def _route(self, request: web.Request) -> dict[str, Any]:
        with Upload(self._budget) as upload:
            prepared = await self._read(request, upload)
        plan = prepared.pool.core.preview(prepared.request, time.monotonic())
        if isinstance(plan, Refusal):
            raise ApiError.of(plan)
        answer = _explain(plan.main)
        return {**answer, "prefill": _explain(plan.prefill)} if plan.prefill else answer

    async def _reserve(self, request: web.Request) -> dict[str, Any]:
        with Upload(self._budget) as upload:
            prepared = await self._read(request, upload)
            # A gateway sends the request to one worker, and reports the first token if it sees one.
            prepared.request.may_split = False
            if self._reservations.is_full:
                raise ApiError.of(_TOO_MANY)
            routed = await self._director.route(prepared.pool, prepared.request)
        prepared.request.forget_tokens()
        lease = routed.lease
        assert lease is not None
        return {
            "reservation": self._reservations.add(routed, time.monotonic()),
            "expires_in_seconds": self._reservations.lifetime_seconds,
            "worker": lease.worker.id,
            "dp_rank": lease.target.rank,
            "url": lease.worker.url,
            "prompt_tokens": lease.prompt_tokens,
            "cached_tokens": lease.cached_tokens,
        }

    async def _first_token(self, request: web.Request) -> dict[str, Any]:
        now = time.monotonic()
        _found(self._reservations.renew(request.match_info["name"], now)).first_token(now)
        return {"ok": True}

    async def _renew(self, request: web.Request) -> dict[str, Any]:
        _found(self._reservations.renew(request.match_info["name"], time.monotonic()))
        return {"ok": True}

    async def _free(self, request: web.Request) -> dict[str, Any]:
        outcome = request.query.get("outcome", "ok")
        if outcome not in _FINAL_OUTCOMES:
            raise ApiError(400, "invalid_outcome", f"Use one of {', '.join(_FINAL_OUTCOMES)}.")
        routed = _found(self._reservations.take(request.match_info["name"]))
        if outcome == Outcome.FAILED:
            routed.fail(routed.lease, may_retry=False, now=time.monotonic())
        routed.end(Outcome(outcome), time.monotonic())
        return {"ok": True}

    async def _read(self, request: web.Request, upload: Upload) -> Prepared:
        sender = claimed_identity(request.headers)
        upload.owner, upload.priority = sender.tenant, sender.priority
        upload.check_room(request.content_length or 0, time.monotonic())
        await upload.read(request)
        path, raw = _as_request(request.query.get("path"), upload.body)
        prepared = await self._director.prepare(path, raw, request.headers)
        if prepared.request.fallback_reason == "invalid_request" and not prepared.request.prompts:
            message = "The body has no usable messages, prompt or token_ids for this route."
            raise ApiError(400, "invalid_prompt", message)
        return prepared


class _Shape(msgspec.Struct):
    """Left undecoded, because a prompt may be huge and is decoded off the event loop."""

    messages: msgspec.Raw = _NULL
    token_ids: msgspec.Raw = _NULL


def _as_request(path: str | None, raw: bytes) -> tuple[str, bytes]:
    """The route and body that a client would have sent."""
    if path is not None and path != COMPLETIONS:
        return path, raw
    raw = raw.removeprefix(codecs.BOM_UTF8)
    try:
        shape = msgspec.json.decode(raw, type=_Shape)
    except MALFORMED:
        # The director says what is wrong with it.
        return CHAT, raw
    if shape.token_ids == _NULL:
        return path or (COMPLETIONS if shape.messages == _NULL else CHAT), raw
    if not _LIST_OF_NUMBERS.match(memoryview(shape.token_ids)):
        raise ApiError(400, "invalid_prompt", "token_ids must be a list of integers.")
    return COMPLETIONS, bodies.edit(raw, {"prompt": shape.token_ids})


def _explain(choice: Choice) -> dict[str, Any]:
    candidates, target = choice.candidates, choice.target
    prompts = candidates.request.prompts
    prompt_tokens = prompts[0].length if prompts else 0
    size = len(candidates)
    priced = choice.policy.terms(candidates)
    terms = {name: np.broadcast_to(term, size).tolist() for name, term in priced.items()}
    costs = total(priced, size).tolist()
    cached, reusable = candidates.cached_tokens.tolist(), candidates.reusable_tokens.tolist()
    return {
        "worker": target.worker.id,
        "dp_rank": target.rank,
        "url": target.worker.url,
        "prompt_tokens": prompt_tokens,
        "prefix_hit_rate": choice.cached_tokens / prompt_tokens if prompt_tokens else 0.0,
        "reason": choice.reason,
        "matched_by": matching.way if (matching := candidates.request.matching) else "load",
        "fallback_reason": candidates.request.fallback_reason,
        "candidates": [
            {
                "worker": candidate.worker.id,
                "dp_rank": candidate.rank,
                "cached_tokens": int(cached[position]),
                "reusable_tokens": int(reusable[position]),
                "cost": costs[position],
                "terms": {name: term[position] for name, term in terms.items()},
            }
            for position, candidate in enumerate(candidates.group.targets)
        ],
    }


def _found(routed: RoutedRequest | None) -> RoutedRequest:
    if routed is None:
        message = "This router has no such reservation. It was freed, or has expired."
        raise ApiError(404, "reservation_not_found", message)
    return routed


def _as_json(answer: Answer) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        return json_response(await answer(request))

    return handle
