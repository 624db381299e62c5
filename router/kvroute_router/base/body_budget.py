"""The memory that request bodies may take, and which of them gives way when it runs out.

A body that an engine already has is a spare, kept only for a retry, and goes first. Next go
uploads that have stalled, and then the requests that matter less than the newcomer.
"""

from asyncio import WriteTransport
from collections import Counter
from collections.abc import Hashable

from kvroute_router.base.errors import ApiError
from kvroute_router.base.refusals import QUEUE_FULL

STALLED_SECONDS = 1.0
# So that a router whose requests are all running stays well under its limit.
SPARE_SHARE = 0.5


def router_busy() -> ApiError:
    message = "The router holds too many request bodies. Try again shortly."
    return ApiError(503, "router_busy", message, {"retry-after": "1"})


class HeldBody:
    """One body. Its bytes count against the budget from their arrival until it is released.

    If the budget takes it away, `lost` is the answer for a client that still needed it.
    """

    def __init__(self, budget: "BodyBudget") -> None:
        self.body = b""
        self.size_bytes = 0
        self.priority = 0
        # Bodies of one priority share the budget evenly by this: a tenant, or its use of a model.
        self.owner: Hashable = ""
        # When its last bytes came, while more are awaited.
        self.arriving_at: float | None = None
        self.lost: ApiError | None = None
        # For a spare: what it is being sent over.
        self.transport: WriteTransport | None = None
        self._budget = budget

    @property
    def is_sent(self) -> bool:
        """Whether all of a spare has left the router."""
        transport = self.transport
        return transport is not None and (
            transport.is_closing() or not transport.get_write_buffer_size()
        )

    def on_displaced(self) -> None:
        """It was lost before an engine had it, so its request must end."""

    def check_room(self, more_bytes: int, now: float) -> None:
        """Raises ApiError if so many more could not be taken now. Displaces nothing."""
        self._check_size(more_bytes)
        if more_bytes > self._budget.free_bytes:
            self._budget.giving_way(self, more_bytes, more_bytes, now)

    def take(self, more_bytes: int, whole_bytes: int, now: float) -> bool:
        """Returns whether others gave way, or raises ApiError. `whole_bytes` may be too low."""
        self._check_size(more_bytes)
        budget = self._budget
        if is_full := more_bytes > budget.free_bytes:
            for other in budget.giving_way(self, more_bytes, whole_bytes, now):
                other.lose()
        budget.free_bytes -= more_bytes
        budget.needed[self] = None
        self.size_bytes += more_bytes
        return is_full

    def lend(self, transport: WriteTransport) -> None:
        """It is on its way to an engine, and is a spare until `keep`."""
        if self in self._budget.needed:
            del self._budget.needed[self]
            self.transport = transport
            self._budget.add_spare(self)

    def keep(self) -> None:
        """The attempt is over, and another may need the body, unless it is `lost` by now."""
        if self.transport is not None:
            self._budget.remove_spare(self)
            self._budget.needed[self] = None
            self.transport = None

    def release(self) -> None:
        self.keep()
        self._budget.needed.pop(self, None)
        self._budget.free_bytes += self.size_bytes
        self.body, self.size_bytes = b"", 0

    def lose(self) -> None:
        was_spare = self.transport is not None
        was_waiting = not was_spare and self.arriving_at is None
        self.lost = ApiError.of(QUEUE_FULL) if was_waiting else router_busy()
        self.release()
        if was_spare:
            self._budget.spares_lost += 1
        else:
            self.on_displaced()

    def _check_size(self, more_bytes: int) -> None:
        if self.size_bytes + more_bytes > (limit := self._budget.max_body_bytes):
            raise ApiError(413, "body_too_large", f"The body is larger than {limit} bytes.")


class BodyBudget:
    def __init__(self, max_body_bytes: int, max_bytes: int) -> None:
        self.max_body_bytes = max_body_bytes
        self.max_bytes = self.free_bytes = max_bytes
        self.spare_bytes = self.spares_lost = 0
        # Those that no engine has yet, oldest first.
        self.needed: dict[HeldBody, None] = {}
        self._spares_by_priority: dict[int, dict[HeldBody, None]] = {}

    def add_spare(self, held: HeldBody) -> None:
        self._spares_by_priority.setdefault(held.priority, {})[held] = None
        self.spare_bytes += held.size_bytes
        # The newest stays even if it is over the share alone.
        excess = self.spare_bytes - max(int(self.max_bytes * SPARE_SHARE), held.size_bytes)
        for other in self._spares_to_drop(excess) if excess > 0 else ():
            other.lose()

    def remove_spare(self, held: HeldBody) -> None:
        spares = self._spares_by_priority[held.priority]
        del spares[held]
        if not spares:
            del self._spares_by_priority[held.priority]
        self.spare_bytes -= held.size_bytes

    def giving_way(
        self, newcomer: HeldBody, more_bytes: int, whole_bytes: int, now: float
    ) -> list[HeldBody]:
        """The bodies whose loss would make room. Raises ApiError if there are not enough."""
        lacking = more_bytes - self.free_bytes
        losers = self._spares_to_drop(lacking)
        lacking -= sum(loser.size_bytes for loser in losers)
        for held in self._lesser_than(newcomer, whole_bytes, now) if lacking > 0 else ():
            losers.append(held)
            if (lacking := lacking - held.size_bytes) <= 0:
                break
        if lacking > 0:
            raise router_busy()
        return losers

    def _spares_to_drop(self, wanted_bytes: int) -> list[HeldBody]:
        """The least urgent, and of those the oldest, which are the nearest to their end."""
        chosen: list[HeldBody] = []
        for priority in sorted(self._spares_by_priority):
            for held in self._spares_by_priority[priority]:
                if wanted_bytes <= 0:
                    return chosen
                if held.is_sent:
                    chosen.append(held)
                    wanted_bytes -= held.size_bytes
        return chosen

    def _lesser_than(self, newcomer: HeldBody, whole_bytes: int, now: float) -> list[HeldBody]:
        """Those that would give way to it, the first to go first."""
        shares: Counter[Hashable] = Counter()
        for held in self.needed:
            shares[held.owner] += held.size_bytes
        own_share = shares[newcomer.owner] - newcomer.size_bytes + whole_bytes

        def is_stalled(held: HeldBody) -> bool:
            return held.arriving_at is not None and now - held.arriving_at > STALLED_SECONDS

        def gives_way(held: HeldBody) -> bool:
            if is_stalled(held) or held.priority != newcomer.priority:
                return is_stalled(held) or held.priority < newcomer.priority
            if held.arriving_at is not None and held.size_bytes > whole_bytes:
                return True
            return held.owner != newcomer.owner and shares[held.owner] > own_share

        lesser = [h for h in reversed(self.needed) if h is not newcomer and gives_way(h)]
        return sorted(lesser, key=lambda h: (not is_stalled(h), h.priority, -shares[h.owner]))
