"""Whose turn it is among the requests that wait for cache room."""

from collections import OrderedDict

from kvroute_router.routing.request import RouteRequest

# A request with at most this share of the first one's prefill does not wait behind it.
SMALL_SHARE = 1 / 4
# While the line stands still, its first may do this much more harm each second, so it moves on.
URGENCY_PER_SECOND = 1 / 15
# A prompt that is sent again this soon after it left the line keeps its place.
PLACE_KEPT_SECONDS = 90.0
MAX_KEPT_PLACES = 8192


class RoomLine:
    def __init__(self) -> None:
        self.first: RouteRequest | None = None
        self._first_tokens = 0
        self.moved_at = 0.0
        self._places: OrderedDict[tuple[str, int], tuple[float, float]] = OrderedDict()

    def put_first(self, request: RouteRequest, prefill_tokens: int, now: float) -> None:
        if self.first is None:
            self.moved_at = now
        self.first, self._first_tokens = request, prefill_tokens

    def may_pass(self, prefill_tokens: float) -> bool:
        return self.first is None or prefill_tokens <= SMALL_SHARE * self._first_tokens

    def allowance(self, request: RouteRequest, prefill_tokens: float, now: float) -> float:
        """The seconds of others' time that a second less of this request's wait is worth."""
        if request is self.first:
            return 1 + (now - self.moved_at) * URGENCY_PER_SECOND
        return float(self.may_pass(prefill_tokens))

    def take_place(self, request: RouteRequest, now: float) -> float | None:
        """When this prompt first asked, if it has lately left the line unserved."""
        asked_at, left_at = self._places.pop(_key(request), (None, now))
        return asked_at if now - left_at <= PLACE_KEPT_SECONDS else None

    def keep_place(self, request: RouteRequest, asked_at: float, now: float) -> None:
        self._places[_key(request)] = (asked_at, now)
        if len(self._places) > MAX_KEPT_PLACES:
            self._places.popitem(last=False)


def _key(request: RouteRequest) -> tuple[str, int]:
    return request.tenant, request.prompt_digest
