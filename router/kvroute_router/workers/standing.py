"""What this router has seen of one worker's answers, and what it therefore keeps from it."""

from dataclasses import dataclass
from math import inf

from kvroute_router.base.faults import ANY_KIND, Fault, Kind

# A success takes a tenth off the strikes, so failing one request in five is enough to get here.
STRIKE_LIMIT = 2.5
KEPT_AFTER_SUCCESS = 0.9
MAX_KINDS = 256
# A worker is proven, or in doubt, for this long after a success or a strike.
RECENT_SECONDS = 30.0
RELAPSE_SECONDS = 60.0
# Trials in a row that bring an ejected worker back. One that fails only at times would pass one.
PASSES = 4
PASSES_AFTER_RELAPSE = 16


class Backoff:
    """A time out that doubles while it keeps being needed."""

    def __init__(self, first_seconds: float, longest_seconds: float) -> None:
        self.until = -inf
        self._first_seconds, self._longest_seconds = first_seconds, longest_seconds
        self._seconds = 0.0

    def begin(self, now: float) -> None:
        if now < self.until:
            return
        is_relapse = now < self.until + self._longest_seconds
        seconds = 2 * self._seconds if is_relapse else self._first_seconds
        self._seconds = min(seconds, self._longest_seconds)
        self.until = now + self._seconds


@dataclass(slots=True)
class _Record:
    strikes: float = 0.0
    served_at: float = -inf
    bar: Backoff | None = None

    def is_barred(self, now: float) -> bool:
        return self.bar is not None and now < self.bar.until


_CLEAN = _Record()


class Standing:
    def __init__(self) -> None:
        # Why it is out of routing, if it is.
        self.ejected_for: Fault | None = None
        self.ejection = Backoff(1.0, RELAPSE_SECONDS)
        self.readmitted_at = -inf
        self._passes = self._passes_needed = 0
        # While it is full.
        self.pause = Backoff(0.25, 1.0)
        self.full_since: float | None = None
        self.struck_at = self.served_at = self.died_at = -inf
        # When the last request that it served was sent to it.
        self.served_sent_at = -inf
        self.barred: list[Kind] = []
        self._overall = _Record()
        self._records = {ANY_KIND: self._overall}

    def on_answered(self, kind: Kind, now: float) -> None:
        """Says nothing of other kinds: an engine that cannot generate may still count tokens."""
        record = self._record(kind)
        record.strikes *= KEPT_AFTER_SUCCESS
        record.served_at = now

    def on_served(self, kind: Kind, sent_at: float, now: float) -> None:
        self.on_answered(kind, now)
        self._overall.strikes *= KEPT_AFTER_SUCCESS
        self.served_at, self.served_sent_at, self.full_since = now, sent_at, None

    def eject(self, fault: Fault, now: float) -> None:
        is_relapse = now < self.readmitted_at + RELAPSE_SECONDS
        self._passes_needed = PASSES_AFTER_RELAPSE if is_relapse else PASSES
        self._passes, self.ejected_for = 0, fault
        self.ejection.begin(now)

    def on_trial(self, has_passed: bool) -> bool:
        """Returns whether an ejected worker has now passed enough of them in a row."""
        self._passes = self._passes + 1 if has_passed else 0
        return self._passes >= self._passes_needed

    def strike(self, kind: Kind, now: float) -> bool:
        """Returns whether that was one too many. After a time out, the first one is."""
        record = self._record(kind)
        record.strikes = min(record.strikes + 1, STRIKE_LIMIT)
        self.struck_at = now
        return record.strikes >= STRIKE_LIMIT

    def bar(self, kind: Kind, now: float) -> None:
        record = self._record(kind)
        record.bar = record.bar or Backoff(10.0, 300.0)
        record.bar.begin(now)

    def lift_bars(self) -> None:
        for record in self._records.values():
            record.bar = None

    def is_barred(self, kind: Kind, now: float) -> bool:
        return self._overall.is_barred(now) or self._records.get(kind, _CLEAN).is_barred(now)

    def review_bars(self, now: float) -> bool:
        """Brings `barred` up to date. Returns whether anything is still kept from the worker."""
        self.barred = [kind for kind, record in self._records.items() if record.is_barred(now)]
        return bool(self.barred) or now < self.pause.until

    def is_proven(self, kind: Kind, now: float) -> bool:
        """It has lately served such a request, and has not been found at fault since."""
        return self._records.get(kind, _CLEAN).served_at > max(self.struck_at, now - RECENT_SECONDS)

    def has_served(self, path: str) -> bool:
        return any(k.path == path and r.served_at > -inf for k, r in self._records.items())

    def _record(self, kind: Kind) -> _Record:
        record = self._records.get(kind)
        if record is None:
            if len(self._records) >= MAX_KINDS:
                del self._records[next(old for old in self._records if old != ANY_KIND)]
            record = self._records[kind] = _Record()
        return record
