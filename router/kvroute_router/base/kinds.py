"""Learns, for each kind of request, whose tokens to match it by. The engines' reports decide.

A kind is a set of features. A conversation only gains features, so a kind with no record of its
own follows the most doubted kind that it contains, and later turns keep to their first turn's way.
"""

from typing import Literal, NamedTuple, TypeVar, get_args

# router: by our own tokens. engine: by those of the engine's tokenizer. chain: by a guess that is
# the same on every turn. Events will not name its blocks, so routers remember where they went.
Way = Literal["router", "engine", "chain"]
WAYS: tuple[Way, ...] = get_args(Way)
Kind = frozenset[int]

MAX_KINDS = 256
# A wrong length can come with right blocks or the reverse, and still has to add up.
DOUBT_PER_MISS = 2
DOUBT_LIMIT = 6
# Our own tokens are trusted again when they are right this many times in a row.
PROOFS_NEEDED = 6

_Value = TypeVar("_Value")


class Kinds:
    def __init__(self) -> None:
        self.demotions = 0
        self._ways: dict[Kind, Way] = {}
        self._doubts: dict[Kind, int] = {}
        self._proofs: dict[Kind, int] = {}

    def way(self, kind: Kind) -> Way:
        if not self._ways:
            return "router"
        contained = (way for other, way in self._ways.items() if other < kind)
        return self._ways.get(kind) or max(contained, key=WAYS.index, default="router")

    def judge(self, kind: Kind, agrees: bool) -> None:
        """Takes a report on the tokens of the kind's present way."""
        doubt = self._doubts.pop(kind, 0) + (-1 if agrees else DOUBT_PER_MISS)
        if doubt >= DOUBT_LIMIT:
            self.demote(kind)
        elif doubt > 0:
            _put(self._doubts, kind, doubt)

    def judge_own(self, kind: Kind, agrees: bool) -> None:
        """Takes a report on our own tokens, for a kind that has left them."""
        proofs = self._proofs.pop(kind, 0) + 1
        if agrees and proofs >= PROOFS_NEEDED:
            _put(self._ways, kind, "router")
        elif agrees:
            _put(self._proofs, kind, proofs)

    def demote(self, kind: Kind) -> None:
        self.demotions += 1
        self._doubts.pop(kind, None)
        _put(self._ways, kind, "engine" if self.way(kind) == "router" else "chain")

    def clear(self) -> None:
        for table in (self._ways, self._doubts, self._proofs):
            table.clear()


def _put(table: dict[Kind, _Value], kind: Kind, value: _Value) -> None:
    """The kind that has gone longest without news makes room."""
    table.pop(kind, None)
    table[kind] = value
    if len(table) > MAX_KINDS:
        del table[next(iter(table))]


class Trial(NamedTuple):
    """How one request was matched, and where to tell whether its engine agreed."""

    kinds: Kinds
    kind: Kind
    # The kind's way at the time, and the way that this request could be given.
    intended: Way
    way: Way

    @property
    def is_current(self) -> bool:
        return self.kinds.way(self.kind) == self.intended

    def report(self, agrees: bool) -> None:
        if self.way == "chain" and self.intended != "router":
            self.kinds.judge_own(self.kind, agrees)
        else:
            self.kinds.judge(self.kind, agrees)
