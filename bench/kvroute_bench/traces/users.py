"""Closed-loop traffic: each user plays one session after another, and waits for every reply."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kvroute_bench.traces.trace import Request, Trace
from kvroute_router.recording.conversations import Conversations
from kvroute_router.recording.rows import repeated_tokens

# Users join over the first sixth of a run, and figures leave out its first third.
JOINING_SHARE = 1 / 6
WARM_UP_SHARE = 1 / 3
# The least that a user waits after a failure, so that failing at once is no busy loop.
RETRY_S = 1.0
# How often a run reports its progress.
CROWD_STEPS = 100


class Crowd(NamedTuple):
    users: int
    seconds: float
    # In place of JOINING_SHARE of the run.
    joining_s: float | None = None

    @property
    def warm_up_s(self) -> float:
        return self.seconds * WARM_UP_SHARE


class Sessions:
    """A trace's conversations. Every turn has its `delay_s`."""

    def __init__(self, trace: Trace) -> None:
        self.turns = _grouped(trace.requests, trace.chunk_tokens)
        uses: Counter[int] = Counter()
        for turns in self.turns:
            uses.update(set[int]().union(*(turn.chunks for turn in turns)))
        # Such as system prompts: these stay the same whoever plays the session.
        self.common_chunks = {chunk for chunk, sessions in uses.items() if sessions > 1}

    def users(self, crowd: Crowd, seed: int) -> list["User"]:
        joining_s = crowd.joining_s or crowd.seconds * JOINING_SHARE
        return [
            User(self, random.Random(seed * 10_000 + number), joining_s)
            for number in range(crowd.users)
        ]


class User:
    """Joins in mid-session, as a running service's users are. Each play's own text is new."""

    def __init__(self, sessions: Sessions, chance: random.Random, joins_within_s: float) -> None:
        self._sessions = sessions
        self._random = chance
        self._start_session()
        self.joins_at_s = chance.uniform(0, joins_within_s)
        self._position = chance.randrange(len(self._turns))

    def turn(self) -> Request:
        request, common = self._turns[self._position], self._sessions.common_chunks
        chunks = (each if each in common else each + self._offset for each in request.chunks)
        return request._replace(chunks=tuple(chunks))

    def advance(self) -> float:
        """Moves on to the next turn, and returns the seconds to wait before sending it."""
        self._position += 1
        if self._position == len(self._turns):
            self._start_session()
        return self._turns[self._position].delay_s or 0.0

    def give_up(self) -> float:
        """As `advance`, after a failure that a retry would not mend: the session is abandoned."""
        self._start_session()
        return RETRY_S

    def _start_session(self) -> None:
        self._turns = self._random.choice(self._sessions.turns)
        self._offset = self._random.getrandbits(30)
        self._position = 0


def _grouped(requests: Sequence[Request], chunk_tokens: int) -> list[list[Request]]:
    """Where the trace names no session, a request continues the one whose prompt it extends.

    So does a recorded request, whose earlier turn may be in another router's file.
    """
    sessions: dict[object, list[Request]] = {}
    conversations = Conversations[object](len(requests))
    for request in requests:
        name: object = request.session
        is_inferred = name is None or request.duration_s is not None
        if is_inferred:
            tokens = (
                request.prompt_tokens if name is None else repeated_tokens(request.prompt_tokens)
            )
            name = conversations.continued(request.chunks) or (
                object() if name is None else (name,)
            )
            conversations.add(request.chunks[: tokens // chunk_tokens], name)
        turns = sessions.setdefault(name, [])
        if is_inferred or request.delay_s is None:
            last = turns[-1] if turns else request
            gap_s = request.arrival_s - last.arrival_s - (last.duration_s or 0)
            request = request._replace(delay_s=max(0.0, gap_s))
        turns.append(request)
    return list(sessions.values())
