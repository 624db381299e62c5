"""Requests held at the router, and the order in which they get their chance.

A higher priority goes first. Within a priority, the tenant that has been served least goes first,
and within a tenant the shortest prefill. Waiting makes up for length, and in time for priority.
Those that wait for cache room form a line of their own, which moves in minutes and not seconds.
"""

import heapq
import math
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
ROOM_PRIORITY_SECONDS = 60.0


@dataclass(eq=False, slots=True)
class QueueEntry(Generic[T]):
    request: RouteRequest
    owner: T
    held_at: float
    deadline: float
    prefill_tokens: int
    # Its choice when it was last scored; None while there is no worker at all.
    target: Target | None = None
    for_room: bool = False
    # How long the same prompt had waited before, in tries that were refused or given up.
    earlier_seconds: float = 0.0
    scored_at: float = -math.inf
    turn: float = field(init=False)

    def __post_init__(self) -> None:
        handicap = min(self.prefill_tokens / AGEING_TOKENS_PER_SECOND, PRIORITY_SECONDS / 2)
        self.turn = self.asked_at + handicap - self.request.priority * self._level_seconds

    @property
    def asked_at(self) -> float:
        return self.held_at - self.earlier_seconds

    @property
    def line_name(self) -> tuple[str, bool]:
        return self.request.tenant, self.for_room

    @property
    def _level_seconds(self) -> float:
        return ROOM_PRIORITY_SECONDS if self.for_room else PRIORITY_SECONDS

    def level(self, now: float) -> float:
        return self.request.priority + (now - self.asked_at) // self._level_seconds


@dataclass(slots=True)
class _Tenant(Generic[T]):
    served_tokens: int
    line: list[QueueEntry[T]] = field(default_factory=list)


def _claim(line: list[QueueEntry[T]]) -> tuple[int, int]:
    """How strong a claim the last in this line has to its place."""
    return line[-1].request.priority, -len(line)


class RequestQueue(Generic[T]):
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self._max_requests = max_requests
        self._max_bytes = max_bytes
        self._tenants: dict[tuple[str, bool], _Tenant[T]] = {}
        self._all: dict[QueueEntry[T], None] = {}
        # A tenant that joins starts here, so it gets no credit for the time it was away.
        self._served_floors = {False: 0, True: 0}
        # What tenants with nobody in line were served, so that leaving wipes no slate.
        self._absent: dict[tuple[str, bool], int] = {}
        self.waiting_for_room = 0
        self.body_bytes = 0
        self.prefill_tokens = 0

    def __len__(self) -> int:
        return len(self._all)

    def __contains__(self, held: QueueEntry[T]) -> bool:
        return held in self._all

    def giving_way_to(self, newcomer: QueueEntry[T]) -> list[QueueEntry[T]] | None:
        """Who must leave for the request to fit, or None if it may not have that much room.

        Less urgent requests give way, and then the last of a tenant that has hogged the queue.
        """
        request = newcomer.request
        extra_requests = len(self._all) + 1 - self._max_requests
        extra_bytes = self.body_bytes + request.body_bytes - self._max_bytes
        losers: list[QueueEntry[T]] = []
        if extra_requests <= 0 and extra_bytes <= 0:
            return losers
        lines = {name: list(tenant.line) for name, tenant in self._tenants.items()}
        while len(losers) < extra_requests or extra_bytes > 0:
            line = min(filter(None, lines.values()), key=_claim, default=None)
            ours = (request.priority, -len(lines.get(newcomer.line_name, ())) - 1)
            if line is None or _claim(line) >= ours:
                return None
            losers.append(line.pop())
            extra_bytes -= losers[-1].request.body_bytes
        return losers

    def add(self, held: QueueEntry[T]) -> None:
        name, floor = held.line_name, self._served_floors[held.for_room]
        if name not in self._tenants:
            self._tenants[name] = _Tenant(max(floor, self._absent.pop(name, 0)))
        insort(self._tenants[name].line, held, key=lambda other: other.turn)
        self._all[held] = None
        self.waiting_for_room += held.for_room
        self.body_bytes += held.request.body_bytes
        self.prefill_tokens += held.prefill_tokens

    def remove(self, held: QueueEntry[T], was_served: bool) -> None:
        tenant, floors = self._tenants[held.line_name], self._served_floors
        tenant.line.remove(held)
        del self._all[held]
        self.waiting_for_room -= held.for_room
        self.body_bytes -= held.request.body_bytes
        self.prefill_tokens -= held.prefill_tokens
        if was_served:
            floors[held.for_room] = max(floors[held.for_room], tenant.served_tokens)
            tenant.served_tokens += held.prefill_tokens
        if not tenant.line:
            self._absent[held.line_name] = self._tenants.pop(held.line_name).served_tokens
        if not self._all:
            self._absent.clear()
        elif len(self._absent) > self._max_requests:
            del self._absent[next(iter(self._absent))]

    def overdue(self, now: float) -> list[QueueEntry[T]]:
        return [held for held in self._all if held.deadline <= now]

    def expected_seconds(self, newcomer: QueueEntry[T]) -> float:
        """It will have to wait about as long as the first of its tenant and priority has."""
        tenant, priority = self._tenants.get(newcomer.line_name), newcomer.request.priority
        equals = (
            (held for held in tenant.line if held.request.priority == priority) if tenant else ()
        )
        return newcomer.turn - next(iter(equals), newcomer).turn

    def in_order(self, now: float, for_room: bool = False) -> Iterator[QueueEntry[T]]:
        """Each request once. The caller may remove the one that it was just given."""
        tenants = [tenant for name, tenant in self._tenants.items() if name[1] == for_room]
        # In a long wait, levels would outweigh tenants' shares, so they stop at the most urgent's.
        priorities = (held.request.priority for tenant in tenants for held in tenant.line)
        top = max(priorities, default=0) if for_room else math.inf

        def place(number: int, index: int) -> tuple[float, int, float, int, int]:
            tenant = tenants[number]
            held = tenant.line[index]
            return (-min(held.level(now), top), tenant.served_tokens, held.turn, number, index)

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
