"""Figures, their targets, and how they are printed."""

import math
from collections.abc import Sequence

import msgspec

# Cost per unit of work may rise by this much over a tenfold size: CPU caches and noise do that
# to code that is linear. Anything quadratic would show as 10.
SCALING_ALLOWANCE = 1.25


class Row(msgspec.Struct, frozen=True):
    """With a peer, `limit` bounds the ratio of our figure to the peer's. No limit: for context."""

    what: str
    unit: str
    ours: float | None
    limit: float | None = None
    at_least: bool = False
    peer: str = ""
    peers_figure: float | None = None
    note: str = ""

    @property
    def judged(self) -> float:
        if self.ours is None:
            return math.nan
        if self.peers_figure is None:
            return self.ours
        return self.ours / self.peers_figure if self.peers_figure else math.inf

    @property
    def verdict(self) -> str:
        if self.ours is None:
            return "not run"
        if self.limit is None:
            return ""
        met = self.judged >= self.limit if self.at_least else self.judged <= self.limit
        return "met" if met else "MISSED"


def scaling(what: str, unit: str, tenth: float, full: float) -> Row:
    """Compares the cost per unit of work at full size with that at a tenth."""
    note = f"{figure(tenth)} to {figure(full)} {unit}"
    return Row(f"Tenth to full size: {what}", "x", full / tenth, SCALING_ALLOWANCE, note=note)


def median_rows(runs: Sequence[Sequence[Row]]) -> list[Row]:
    """Each row from the run in which it was the median, so its peer is from that run too."""
    return [
        sorted(versions, key=lambda row: row.judged, reverse=versions[0].at_least)[len(runs) // 2]
        for versions in zip(*runs, strict=True)
    ]


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def _cells(row: Row) -> list[str]:
    target = ours = peer = ""
    if row.limit is not None:
        unit = "x peer" if row.peer else row.unit
        target = f"at {'least' if row.at_least else 'most'} {figure(row.limit)} {unit}"
    if row.ours is not None:
        ours = f"{figure(row.ours)} {row.unit}"
    if row.peers_figure is not None:
        ours += f" ({row.judged:.2f} x)"
        peer = f"{row.peer}: {figure(row.peers_figure)} {row.unit}"
    return [row.what, target, ours, peer, row.verdict, row.note]


def markdown(rows: Sequence[Row]) -> str:
    header = ["What", "Target", "kvroute", "Peer", "Result", "Notes"]
    body = [[" ".join(cell.replace("|", r"\|").split()) for cell in _cells(row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    widths[-1] = len(header[-1])
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def as_json(conditions: dict[str, str], rows: Sequence[Row]) -> bytes:
    judged = [{**msgspec.structs.asdict(row), "result": row.verdict} for row in rows]
    return msgspec.json.format(msgspec.json.encode({"conditions": conditions, "rows": judged}))
