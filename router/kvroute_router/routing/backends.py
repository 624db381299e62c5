"""Which of a route's pools gets a request. Weights split only the new conversations."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from kvroute_common.wire import HASH_BYTES
from kvroute_router.base.prompt import matched_by
from kvroute_router.routing.chooser import Choice, Plan
from kvroute_router.routing.core import RoutingCore
from kvroute_router.routing.policies import total
from kvroute_router.routing.request import RouteRequest

MAX_MATCH_ENDS = 50_000


class Offer(NamedTuple):
    """One backend, and the request as that backend would get it."""

    core: RoutingCore
    request: RouteRequest
    # None where the route's backends are priced together.
    weight: float | None


class MatchEnds:
    """Tells a conversation's own cached prefix from one that many conversations open with.

    A conversation's match ends further on at each turn. A match that ends where an unrelated
    prompt's did is a shared prefix, such as a system prompt.
    """

    def __init__(self) -> None:
        # By the last matched block: the length and digest of the prompt, or None once it is shared.
        self._seen: OrderedDict[bytes, tuple[int, int] | None] = OrderedDict()

    def is_own(self, block: bytes, tokens: bytes) -> bool:
        before = self._seen.pop(block, (0, xxh3_64_intdigest(b"")))
        is_own = before is not None and xxh3_64_intdigest(tokens[: before[0]]) == before[1]
        self._seen[block] = (len(tokens), xxh3_64_intdigest(tokens)) if is_own else None
        if len(self._seen) > MAX_MATCH_ENDS:
            self._seen.popitem(last=False)
        return is_own


class BackendChooser:
    def __init__(self, rng: random.Random | None = None) -> None:
        self._rng = rng or random.Random()
        self._match_ends = MatchEnds()

    def choose(self, offers: Sequence[Offer], now: float) -> int:
        """The position of an offer. One with no ready worker is taken only if all are so."""
        for at, (core, request, _) in enumerate(offers):
            # That pool refuses it, which keeps it from the other pools' engines too.
            if core.judge.quarantine.refusal(request.fingerprint, now):
                return at
        previews = [offer.core.preview(offer.request, now) for offer in offers]
        plans = {at: plan for at, plan in enumerate(previews) if isinstance(plan, Plan)}
        own_shares = {at: self._own_share(plan.prefiller) for at, plan in plans.items()}
        for at in plans:
            session_id = offers[at].request.session_id
            if session_id is not None and offers[at].core.sessions.lookup(session_id, now):
                return at
        if plans and offers[0].weight is None:
            return min(
                plans, key=lambda at: (*_price(offers[at], plans[at], now), self._rng.random())
            )
        if any(own_shares.values()):
            return max(own_shares, key=own_shares.__getitem__)
        places = list(plans or range(len(offers)))
        return self._rng.choices(places, [offers[at].weight or 1.0 for at in places])[0]

    def _own_share(self, choice: Choice) -> float:
        """How much of the prompt the pool holds, unless others open with that part too."""
        candidates = choice.candidates
        request, best = candidates.request, int(candidates.reusable_tokens.argmax())
        block_size = candidates.group.targets[best].worker.block_size
        blocks = int(candidates.reusable_tokens[best]) // block_size
        if not blocks or not request.prompts:
            return 0.0
        hashes = request.hashes(block_size, candidates.group.adapter)
        last = hashes[(blocks - 1) * HASH_BYTES : blocks * HASH_BYTES]
        is_own = self._match_ends.is_own(last, matched_by(request.prompts[0]))
        return blocks * block_size / request.prompt_tokens if is_own else 0.0


def _price(offer: Offer, plan: Plan, now: float) -> tuple[bool, float]:
    """Whether it would wait, and its cost in seconds, since pools differ in speed."""
    choice, core = plan.prefiller, offer.core
    costs = total(choice.policy.terms(choice.candidates), len(choice.candidates))
    seconds = float(costs[choice.position]) * core.latency.seconds_per_token
    return core.waiting.must_wait(offer.request, plan, now), seconds
