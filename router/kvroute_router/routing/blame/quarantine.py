"""Requests that have failed on several workers, remembered so that repeats do no more harm."""

from collections import OrderedDict
from dataclasses import dataclass, field
from math import ceil, inf
from typing import NamedTuple

import msgspec

from kvroute_router.base.refusals import Refusal
from kvroute_router.workers.standing import Standing

MAX_RECORDS = 10_000
MAX_SHARED = 64
MEMORY_SECONDS = 600.0
CRASH_LIMIT = 2
# Enough for health checks to show whether the engines died.
HOLD_AFTER_CRASHES_SECONDS = 5.0
LONGEST_HOLD_SECONDS = 60.0
# A death that is noticed this close to a crash belongs to it.
DEATH_WINDOW_SECONDS = 30.0

KILLS_ENGINES = Refusal(
    400,
    "request_kills_engines",
    "Engines died while they ran this very request, so it is not sent to another. Change it.",
)


class SharedHold(msgspec.Struct, frozen=True, array_like=True):
    fingerprint: int
    seconds: float
    is_killer: bool


class _Crash(NamedTuple):
    standing: Standing
    at: float
    # How long the request had been running.
    seconds: float

    @property
    def was_a_death(self) -> bool:
        return abs(self.standing.died_at - self.at) < DEATH_WINDOW_SECONDS


@dataclass(slots=True)
class Record:
    failed_at: float
    failures: int = 0
    workers: set[str] = field(default_factory=set)
    crashes: list[_Crash] = field(default_factory=list)
    # How often a client was told that it had failed on several workers.
    rounds: int = 0
    held_until: float = -inf
    # One more if the crashes were unlike, or another request was there at both.
    deaths_to_convict: int = CRASH_LIMIT
    is_killer: bool = False

    @property
    def has_crashed_enough(self) -> bool:
        return len(self.crashes) >= CRASH_LIMIT


class Quarantine:
    """Records are by a request's fingerprint. A success anywhere clears one."""

    def __init__(self) -> None:
        self.records: OrderedDict[int, Record] = OrderedDict()
        self._held: dict[int, Record] = {}
        self._held_by_others: dict[int, tuple[float, bool]] = {}

    def refusal(self, fingerprint: int, now: float) -> Refusal | None:
        until, is_killer = self._held_by_others.get(fingerprint, (-inf, False))
        if (record := self._held.get(fingerprint)) and record.held_until > until:
            until, is_killer = record.held_until, record.is_killer
        if now >= until:
            return None
        if is_killer:
            return KILLS_ENGINES
        message = "This very request has just failed on several workers."
        return Refusal(502, "request_keeps_failing", message, ceil(until - now))

    def has_crashed(self, fingerprint: int) -> bool:
        record = self.records.get(fingerprint)
        return record is not None and bool(record.crashes)

    def note(self, fingerprint: int, worker_id: str, now: float) -> Record:
        """Notes a failure. A request with no fingerprint is not remembered."""
        record = self.records.pop(fingerprint, None) or Record(now)
        record.failed_at, record.failures = now, record.failures + 1
        record.workers.add(worker_id)
        if fingerprint:
            self.records[fingerprint] = record
            if len(self.records) > MAX_RECORDS:
                self.clear(next(iter(self.records)))
        return record

    def note_crash(self, record: Record, standing: Standing, sent_at: float, now: float) -> None:
        if record.crashes:
            last = record.crashes[-1]
            # Copies of a request that were in flight together are one piece of evidence. So are
            # breaks on one worker that has not died in between.
            if sent_at < last.at or (last.standing is standing and not last.was_a_death):
                return
        record.crashes = [*record.crashes[-CRASH_LIMIT:], _Crash(standing, now, now - sent_at)]
        if len(record.crashes) != CRASH_LIMIT:
            return
        sooner, later = sorted(crash.seconds for crash in record.crashes)
        if later > 4 * sooner + HOLD_AFTER_CRASHES_SECONDS:
            record.deaths_to_convict = CRASH_LIMIT + 1
        for other in self._held.values():
            if other is not record and other.has_crashed_enough and not other.is_killer:
                last = other.crashes[-1]
                if last.standing is standing and last.at >= sent_at:
                    record.deaths_to_convict = other.deaths_to_convict = CRASH_LIMIT + 1

    def hold(self, fingerprint: int, now: float) -> None:
        """The request has failed for good. After errors alone, its first repeat is let through."""
        record = self.records.get(fingerprint)
        if record is None or not (record.has_crashed_enough or len(record.workers) > 1):
            return
        if record.has_crashed_enough or record.rounds:
            first = HOLD_AFTER_CRASHES_SECONDS if record.has_crashed_enough else 1.0
            seconds = min(first * 2 ** min(record.rounds, 8), LONGEST_HOLD_SECONDS)
            record.held_until = max(record.held_until, now + seconds)
            self._held[fingerprint] = record
        record.rounds += 1

    def clear(self, fingerprint: int) -> None:
        self.records.pop(fingerprint, None)
        self._held.pop(fingerprint, None)

    def tick(self, now: float) -> None:
        for fingerprint, record in list(self._held.items()):
            deaths = sum(crash.was_a_death for crash in record.crashes)
            if deaths >= record.deaths_to_convict and not record.is_killer:
                record.is_killer, record.held_until = True, record.failed_at + MEMORY_SECONDS
            elif now > max(record.held_until, record.failed_at + DEATH_WINDOW_SECONDS):
                del self._held[fingerprint]
        while self.records:
            fingerprint, record = next(iter(self.records.items()))
            if now < record.failed_at + MEMORY_SECONDS:
                break
            self.clear(fingerprint)
        self._held_by_others = {k: v for k, v in self._held_by_others.items() if now < v[0]}

    def share(self, now: float) -> list[SharedHold]:
        """What other routers should refuse too: the requests that may have killed engines."""
        return [
            SharedHold(fingerprint, record.held_until - now, record.is_killer)
            for fingerprint, record in self._held.items()
            if record.has_crashed_enough and now < record.held_until
        ][-MAX_SHARED:]

    def merge(self, shared: list[SharedHold], now: float) -> None:
        for hold in shared[:MAX_SHARED]:
            has_room = len(self._held_by_others) < MAX_RECORDS
            if has_room and hold.fingerprint and 0 < hold.seconds <= MEMORY_SECONDS:
                self._held_by_others[hold.fingerprint] = (now + hold.seconds, hold.is_killer)
