"""Requests held at the router, and the order in which they get their chance.

A higher priority goes first. Within a priority, the tenant that has been served least goes first,
and within a tenant the shortest prefill. Waiting makes up for length, and in time for priority.
"""

import heapq
from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from kvroute_router.routing.request import RouteRequest
from kvroute_router.workers.worker import Target

T = TypeVar("T")

# A second of waiting makes up for this many tokens, so a long prompt is overtaken only so long.
AGEING_TOKENS_PER_SECOND = 16_384
# And this much waiting for one level of priority, which no length outweighs.
PRIORITY_SECONDS = 10.0


@dataclass(eq=False, slots=True)
class QueueEntry(Generic[T]):
    request: RouteRequest
    owner: T
    held_at: float
    deadline: float
    prefill_tokens: int
    # Its choice when it was last scored; None while there is no worker at all.
    target: Target | None = None
    turn: float = field(init=False)

    def __post_init__(self) -> None:
        handicap = min(self.prefill_tokens / AGEING_TOKENS_PER_SECOND, PRIORITY_SECONDS / 2)
        self.turn = self.held_at + handicap - self.request.priority * PRIORITY_SECONDS

    def level(self, now: float) -> float:
        return self.request.priority + (now - self.held_at) // PRIORITY_SECONDS


@dataclass(slots=True)
class _Tenant(Generic[T]):
    served_tokens: int
    line: list[QueueEntry[T]] = field(default_factory=list)


class RequestQueue(Generic[T]):
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self._max_requests = max_requests
        self._max_bytes = max_bytes
        self._tenants: dict[str, _Tenant[T]] = {}
        self._all: dict[QueueEntry[T], None] = {}
        # A tenant that joins starts here, so it gets no credit for the time it was away.
        self._served_floor = 0
        self.body_bytes = 0
        self.prefill_tokens = 0

    def __len__(self) -> int:
        return len(self._all)

    def __contains__(self, held: QueueEntry[T]) -> bool:
        return held in self._all

    def has_room(self, request: RouteRequest) -> bool:
        fits = self.body_bytes + request.body_bytes <= self._max_bytes
        return fits and len(self._all) < self._max_requests

    def giving_way_to(self, request: RouteRequest) -> QueueEntry[T] | None:
        """In a full queue: a less urgent request, or the last of a tenant that has hogged it."""
        if not self._tenants or request.body_bytes > self._max_bytes:
            return None
        own = self._tenants.get(request.tenant)
        line = max(
            (tenant.line for tenant in self._tenants.values()),
            key=lambda line: (-line[-1].request.priority, len(line)),
        )
        theirs = (line[-1].request.priority, -len(line))
        ours = (request.priority, -(len(own.line) if own else 0) - 1)
        return line[-1] if theirs < ours else None

    def add(self, held: QueueEntry[T]) -> None:
        tenant = self._tenants.setdefault(held.request.tenant, _Tenant(self._served_floor))
        insort(tenant.line, held, key=lambda other: other.turn)
        self._all[held] = None
        self.body_bytes += held.request.body_bytes
        self.prefill_tokens += held.prefill_tokens

    def remove(self, held: QueueEntry[T], was_served: bool) -> None:
        tenant = self._tenants[held.request.tenant]
        tenant.line.remove(held)
        del self._all[held]
        self.body_bytes -= held.request.body_bytes
        self.prefill_tokens -= held.prefill_tokens
        if was_served:
            self._served_floor = max(self._served_floor, tenant.served_tokens)
            tenant.served_tokens += held.prefill_tokens
        if not tenant.line:
            del self._tenants[held.request.tenant]

    def overdue(self, now: float) -> list[QueueEntry[T]]:
        return [held for held in self._all if held.deadline <= now]

    def in_order(self, now: float) -> Iterator[QueueEntry[T]]:
        """Each request once. The caller may remove the one that it was just given."""
        tenants = list(self._tenants.values())

        def place(number: int, index: int) -> tuple[float, int, float, int, int]:
            tenant = tenants[number]
            held = tenant.line[index]
            return (-held.level(now), tenant.served_tokens, held.turn, number, index)

        heads = [place(number, 0) for number in range(len(tenants))]
        heapq.heapify(heads)
        while heads:
            *_, number, index = heapq.heappop(heads)
            line = tenants[number].line
            held = line[index]
            yield held
            index += held in self._all
            if index < len(line):
                heapq.heappush(heads, place(number, index))
