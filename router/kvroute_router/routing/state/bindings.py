"""Which target a session, or a stored response, belongs to. Bounded, expiring and shareable."""

from collections import OrderedDict, deque
from itertools import islice

import msgspec
from xxhash import xxh3_64_intdigest

from kvroute_common.wire import Name, Rank

MAX_BINDINGS = 50_000
# How many of the newest bindings, and of the others in turn, a full share repeats.
REPEATED_BINDINGS = 256


class SharedBinding(msgspec.Struct, frozen=True, array_like=True):
    """Clocks differ between routers, so a binding travels with its age."""

    key: int
    worker: Name
    rank: Rank
    age_seconds: float


def _key(name: str) -> int:
    """Ids are the client's and of any length, so only a hash is kept or sent."""
    return xxh3_64_intdigest(name.encode(errors="surrogatepass"))


class Bindings:
    """When it is full, the binding made longest ago goes."""

    def __init__(self, lifetime_seconds: float) -> None:
        self._lifetime_seconds = lifetime_seconds
        self._bound: OrderedDict[int, tuple[str, int, float]] = OrderedDict()
        self._unshared: deque[int] = deque(maxlen=4 * REPEATED_BINDINGS)
        self._repeat_from = 0

    def __len__(self) -> int:
        return len(self._bound)

    def lookup(self, name: str, now: float) -> tuple[str, int] | None:
        found = self._bound.get(_key(name))
        return found[:2] if found and now - found[2] < self._lifetime_seconds else None

    def bind(self, name: str, worker_id: str, rank: int, now: float) -> None:
        key = _key(name)
        self._put(key, worker_id, rank, now)
        self._unshared.append(key)

    def share(self, now: float, with_repeats: bool) -> list[SharedBinding]:
        """New bindings. Repeats make up for lost messages, and teach a new router the rest."""
        keys = dict.fromkeys(self._unshared)
        self._unshared.clear()
        if with_repeats:
            start = self._repeat_from if self._repeat_from < len(self._bound) else 0
            self._repeat_from = start + REPEATED_BINDINGS
            keys.update(dict.fromkeys(islice(reversed(self._bound), REPEATED_BINDINGS)))
            keys.update(dict.fromkeys(islice(self._bound, start, self._repeat_from)))
        found = ((key, self._bound[key]) for key in keys if key in self._bound)
        return [SharedBinding(key, worker, rank, now - at) for key, (worker, rank, at) in found]

    def merge(self, shared: list[SharedBinding], now: float) -> None:
        for binding in shared:
            if not 0 <= binding.age_seconds < self._lifetime_seconds:
                continue
            bound_at = now - binding.age_seconds
            known = self._bound.get(binding.key)
            # Each trip makes a binding look a little younger; an echo must not keep it alive.
            is_same = known is not None and known[:2] == (binding.worker, binding.rank)
            if known is None or bound_at > known[2] + (1.0 if is_same else 0.0):
                self._put(binding.key, binding.worker, binding.rank, bound_at)

    def expire(self, now: float) -> None:
        while self._bound and now - next(iter(self._bound.values()))[2] >= self._lifetime_seconds:
            self._bound.popitem(last=False)

    def _put(self, key: int, worker_id: str, rank: int, bound_at: float) -> None:
        self._bound[key] = (worker_id, rank, bound_at)
        self._bound.move_to_end(key)
        if len(self._bound) > MAX_BINDINGS:
            self._bound.popitem(last=False)
