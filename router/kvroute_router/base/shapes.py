"""Learns, for each shape of request, whose tokens to match it by. The engines' reports decide.

A shape is a set of features. A conversation only gains features, so a shape with no record of its
own follows the most doubted shape that it contains, and later turns keep to their first turn's way.
"""

from typing import Literal, NamedTuple, TypeVar, get_args

# router: by our own tokens. engine: by those of the engine's tokenizer. chain: by a guess that is
# the same on every turn. Events will not name its blocks, so routers remember where they went.
Way = Literal["router", "engine", "chain"]
WAYS: tuple[Way, ...] = get_args(Way)
Shape = frozenset[int]

MAX_SHAPES = 256
# A wrong length can come with right blocks or the reverse, and still has to add up.
DOUBT_PER_MISS = 2
DOUBT_LIMIT = 6
# Our own tokens are trusted again when they are right this many times in a row.
PROOFS_NEEDED = 6

_Value = TypeVar("_Value")


class Shapes:
    def __init__(self) -> None:
        self.demotions = 0
        self._ways: dict[Shape, Way] = {}
        self._doubts: dict[Shape, int] = {}
        self._proofs: dict[Shape, int] = {}

    def way(self, shape: Shape) -> Way:
        if not self._ways:
            return "router"
        contained = (way for other, way in self._ways.items() if other < shape)
        return self._ways.get(shape) or max(contained, key=WAYS.index, default="router")

    def judge(self, shape: Shape, agrees: bool) -> None:
        """Takes a report on the tokens of the shape's present way."""
        doubt = self._doubts.pop(shape, 0) + (-1 if agrees else DOUBT_PER_MISS)
        if doubt >= DOUBT_LIMIT:
            self.demote(shape)
        elif doubt > 0:
            _put(self._doubts, shape, doubt)

    def judge_own(self, shape: Shape, agrees: bool) -> None:
        """Takes a report on our own tokens, for a shape that has left them."""
        proofs = self._proofs.pop(shape, 0) + 1
        if agrees and proofs >= PROOFS_NEEDED:
            _put(self._ways, shape, "router")
        elif agrees:
            _put(self._proofs, shape, proofs)

    def demote(self, shape: Shape) -> None:
        self.demotions += 1
        self._doubts.pop(shape, None)
        _put(self._ways, shape, "engine" if self.way(shape) == "router" else "chain")

    def clear(self) -> None:
        for table in (self._ways, self._doubts, self._proofs):
            table.clear()


def _put(table: dict[Shape, _Value], shape: Shape, value: _Value) -> None:
    """The shape that has gone longest without news makes room."""
    table.pop(shape, None)
    table[shape] = value
    if len(table) > MAX_SHAPES:
        del table[next(iter(table))]


class Matching(NamedTuple):
    """How one request was matched, and where to tell whether its engine agreed."""

    shapes: Shapes
    shape: Shape
    # The shape's way at the time, and the way that this request could be given.
    intended: Way
    way: Way

    @property
    def is_current(self) -> bool:
        return self.shapes.way(self.shape) == self.intended

    def report(self, agrees: bool) -> None:
        if self.way == "chain" and self.intended != "router":
            self.shapes.judge_own(self.shape, agrees)
        else:
            self.shapes.judge(self.shape, agrees)
