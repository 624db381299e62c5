"""What each key has used in the last minute, at this router and at the others.

Use is summed by the second. A router tells the others its own sums, whole and not as increments,
so a message that is lost or repeated does no harm. Each answers at once with its own, and says
which message it has heard.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import msgspec

from kvroute_common.wire import MALFORMED
from kvroute_router.base.errors import ApiError
from kvroute_router.requests.keys import Rates

WINDOW_SECONDS = 60
# How long to wait for a router to answer, before taking it to have admitted nothing.
ANSWER_SECONDS = 2.0
HELLO_SECONDS = 2.0
PEER_TIMEOUT_SECONDS = 3 * HELLO_SECONDS
RESEND_SECONDS = 10.0
SUMS_PER_MESSAGE = 4096
MAX_ACCOUNTS = 200_000

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Sum(msgspec.Struct, array_like=True):
    account: str
    second: int
    seconds_left: Annotated[float, msgspec.Meta(le=2 * WINDOW_SECONDS)]
    requests: _Count
    tokens: _Count


class _News(msgspec.Struct):
    router: str
    number: int
    sums: list[_Sum]
    # The last message that it has from each other router.
    heard: dict[str, int]


class _Peer(NamedTuple):
    heard_at: float
    its_number: int
    our_number: int


class _Unanswered(NamedTuple):
    admitted_at: float
    # Of the message that tells of it.
    number: int
    tokens: int


_decode = msgspec.msgpack.Decoder(_News).decode


@dataclass(slots=True)
class _Slot:
    expires_at: float
    requests: int = 0
    tokens: int = 0


@dataclass(slots=True)
class _Account:
    # By the router and its own second.
    slots: dict[tuple[str, int], _Slot] = field(default_factory=dict)
    requests: int = 0
    tokens: int = 0
    next_expiry_at: float = math.inf
    unanswered: deque[_Unanswered] = field(default_factory=deque)
    mean_output_tokens: float | None = None

    def slot(self, key: tuple[str, int], expires_at: float) -> _Slot:
        self.next_expiry_at = min(self.next_expiry_at, expires_at)
        return self.slots.setdefault(key, _Slot(expires_at))

    def add(self, slot: _Slot, requests: int, tokens: int) -> None:
        slot.requests, slot.tokens = slot.requests + requests, slot.tokens + tokens
        self.requests, self.tokens = self.requests + requests, self.tokens + tokens

    def expire(self, now: float) -> None:
        if now >= self.next_expiry_at:
            live = self.slots = {k: s for k, s in self.slots.items() if s.expires_at > now}
            self.requests = sum(slot.requests for slot in live.values())
            self.tokens = sum(slot.tokens for slot in live.values())
            self.next_expiry_at = min((s.expires_at for s in live.values()), default=math.inf)


class Deposit(NamedTuple):
    """The tokens that a request is expected to use, counted from its admission."""

    account: str
    second: int
    tokens: int


def _exceeded(rates: Rates, requests: int, tokens: int, prompt_tokens: int) -> str | None:
    if rates.requests and requests >= rates.requests:
        return f"{rates.requests} requests"
    # A prompt that is over the limit by itself gets a minute of its own.
    if rates.tokens and tokens and tokens + max(1, prompt_tokens) > rates.tokens:
        return f"{rates.tokens} tokens"
    return None


class RateLimits:
    # Until a key's first reply ends, and unless the request asks for less.
    FIRST_OUTPUT_GUESS = 256

    def __init__(self, router_id: str) -> None:
        self._id = router_id
        self._accounts: dict[str, _Account] = {}
        self._peers: dict[str, _Peer] = {}
        self._number = 0
        self._owes_answer = False
        self._unsent: set[tuple[str, int]] = set()
        self._resent_at = -math.inf

    @property
    def has_news(self) -> bool:
        return bool(self._unsent) or self._owes_answer

    def check(self, rates: Rates, prompt_tokens: int, now: float) -> None:
        """Raises ApiError if the request would exceed a limit."""
        account = self._account(rates.account, now)
        requests, tokens, free_at = account.requests, account.tokens, now
        if limit := _exceeded(rates, requests, tokens, prompt_tokens):
            for slot in sorted(account.slots.values(), key=lambda slot: slot.expires_at):
                requests, tokens = requests - slot.requests, tokens - slot.tokens
                free_at = slot.expires_at
                if not _exceeded(rates, requests, tokens, prompt_tokens):
                    break
            seconds = min(WINDOW_SECONDS, max(1, math.ceil(free_at - now)))
            message = f"This key is limited to {limit} a minute."
            raise ApiError(429, "rate_limit_exceeded", message, {"retry-after": str(seconds)})

    def admit(
        self, rates: Rates, prompt_tokens: int, most_output_tokens: float, now: float
    ) -> Deposit | None:
        """Raises as `check` does. None means: ask again shortly.

        That is when the limit would be reached if every other router had admitted as much as
        this one has since they last answered it.
        """
        self.check(rates, prompt_tokens, now)
        account, peers = self._accounts[rates.account], len(self._peers)
        answered = min((peer.our_number for peer in self._peers.values()), default=math.inf)
        unanswered = account.unanswered
        while unanswered and (
            unanswered[0].number <= answered or unanswered[0].admitted_at < now - ANSWER_SECONDS
        ):
            unanswered.popleft()
        requests = account.requests + peers * len(unanswered)
        tokens = account.tokens + peers * sum(each.tokens for each in unanswered)
        if _exceeded(rates, requests, tokens, prompt_tokens):
            return None
        usual = account.mean_output_tokens
        output = min(most_output_tokens, self.FIRST_OUTPUT_GUESS if usual is None else usual)
        deposit = Deposit(rates.account, math.floor(now), prompt_tokens + round(output))
        unanswered.append(_Unanswered(now, self._number + 1, deposit.tokens))
        self._add(rates.account, deposit.second, 1, deposit.tokens)
        return deposit

    def settle(self, deposit: Deposit, prompt_tokens: int, output_tokens: int, now: float) -> None:
        account = self._account(deposit.account, now)
        if output_tokens:
            usual = account.mean_output_tokens or output_tokens
            account.mean_output_tokens = usual + (output_tokens - usual) / 8
        more_tokens = prompt_tokens + output_tokens - deposit.tokens
        if more_tokens > 0:
            self._add(deposit.account, math.floor(now), 0, more_tokens)
        elif more_tokens and (self._id, deposit.second) in account.slots:
            self._add(deposit.account, deposit.second, 0, more_tokens)

    def news(self, now: float) -> Iterator[bytes]:
        """The messages for other routers. Call it when `has_news`, and every HELLO_SECONDS."""
        oldest = now - PEER_TIMEOUT_SECONDS
        self._peers = {name: peer for name, peer in self._peers.items() if peer.heard_at > oldest}
        self._number, self._owes_answer = self._number + 1, False
        heard = {name: peer.its_number for name, peer in self._peers.items()}
        if now - self._resent_at >= RESEND_SECONDS:
            self._resent_at = now
            self._sweep(now)
        unsent, self._unsent, sums = self._unsent, set(), []
        for name, second in unsent:
            if slot := self._account(name, now).slots.get((self._id, second)):
                sums.append(_Sum(name, second, slot.expires_at - now, slot.requests, slot.tokens))
        for start in range(0, len(sums) or 1, SUMS_PER_MESSAGE):
            part = sums[start : start + SUMS_PER_MESSAGE]
            yield msgspec.msgpack.encode(_News(self._id, self._number, part, heard))

    def on_news(self, payload: bytes, now: float) -> None:
        try:
            news = _decode(payload)
        except MALFORMED:
            return
        if news.router == self._id:
            return
        if news.router not in self._peers:
            # It has just started, or was cut off, and needs to hear everything.
            self._resent_at, self._owes_answer = -math.inf, True
        self._owes_answer |= bool(news.sums)
        self._peers[news.router] = _Peer(now, news.number, news.heard.get(self._id, 0))
        for each in news.sums:
            if each.account in self._accounts or len(self._accounts) < MAX_ACCOUNTS:
                account = self._account(each.account, now)
                slot = account.slot((news.router, each.second), now + each.seconds_left)
                account.add(slot, each.requests - slot.requests, each.tokens - slot.tokens)

    def _account(self, name: str, now: float) -> _Account:
        account = self._accounts.get(name) or self._accounts.setdefault(name, _Account())
        account.expire(now)
        return account

    def _add(self, name: str, second: int, requests: int, tokens: int) -> None:
        account = self._accounts[name]
        account.add(account.slot((self._id, second), second + WINDOW_SECONDS), requests, tokens)
        self._unsent.add((name, second))

    def _sweep(self, now: float) -> None:
        """Forgets idle keys, and marks all of this router's sums as unsent."""
        for name in list(self._accounts):
            if not (slots := self._account(name, now).slots):
                del self._accounts[name]
            self._unsent.update((name, second) for router, second in slots if router == self._id)
