"""This router's recent traffic, for `/status` and the dashboard."""

from collections import defaultdict, deque

from kvroute_router.base.recent import RecentRatio, RecentSum
from kvroute_router.workers.worker import Target

TTFT_WINDOW_SECONDS = 30.0
TTFT_SAMPLES = 1024
# A conversation's turns are minutes apart, so a cache's worth must outlast a pause.
CACHE_WORTH_HALF_LIFE_SECONDS = 120.0


class Traffic:
    def __init__(self) -> None:
        self.requests = RecentSum()
        self.prompt_tokens = RecentSum()
        self.predicted_hit_rate = RecentRatio()
        # By the usage in engines' replies, for engines that export no hit counters.
        self.reported_hit_rate = RecentRatio()
        self.prefill_tokens_per_request = RecentRatio()
        # From arrival to end, for requests that are not streamed.
        self.reply_seconds = RecentRatio()
        self._ttfts: deque[tuple[float, float]] = deque(maxlen=TTFT_SAMPLES)
        self._unique_hits: dict[Target, RecentSum] = {}
        self._requests_by_target: defaultdict[Target, RecentSum] = defaultdict(RecentSum)

    def on_dispatch(self, prompt_tokens: int, reusable_tokens: int, now: float) -> None:
        self.requests.add(1, now)
        self.prompt_tokens.add(prompt_tokens, now)
        self.predicted_hit_rate.add(reusable_tokens, prompt_tokens, now)
        self.prefill_tokens_per_request.add(prompt_tokens - reusable_tokens, 1, now)

    def on_sent_to(self, target: Target, now: float) -> None:
        self._requests_by_target[target].add(1, now)

    def share(self, target: Target, now: float) -> float:
        """Of recent requests. In a hand-off both sides count, as does each try."""
        own, whole = self._requests_by_target.get(target), self.requests.value(now)
        return min(1.0, own.value(now) / whole) if own and whole else 0.0

    def on_first_token(self, ttft_seconds: float, now: float) -> None:
        self._ttfts.append((now, ttft_seconds))

    def on_unique_hit(self, target: Target, tokens: float, now: float) -> None:
        if target not in self._unique_hits:
            self._unique_hits[target] = RecentSum(CACHE_WORTH_HALF_LIFE_SECONDS)
        self._unique_hits[target].add(tokens, now)

    def unique_hit_tokens(self, target: Target, now: float) -> float:
        return self._unique_hits[target].value(now) if target in self._unique_hits else 0.0

    def recent_ttfts(self, now: float) -> list[float]:
        """In seconds, shortest first."""
        return sorted(ttft for at, ttft in self._ttfts if now - at <= TTFT_WINDOW_SECONDS)

    def forget(self, target: Target) -> None:
        self._unique_hits.pop(target, None)
        self._requests_by_target.pop(target, None)
