"""Draws a sweep. It needs the `chart` extra."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from kvroute_bench.report import Summary
from kvroute_bench.sim.sweep import Point
from kvroute_common.errors import UserError


class _Axis(NamedTuple):
    title: str
    name: str
    value: Callable[[Point], float | str]


_AXES = [
    _Axis("users", "{} users", lambda point: point.crowd.users if point.crowd else 0),
    _Axis("speed, times the trace's own", "{:g}x", lambda point: point.speed),
    _Axis("workers", "{} workers", lambda point: str(point.pool)),
]
_PANELS = {
    "turns_per_minute": "Turns a minute",
    "hit_rate": "Hit rate",
    "ttft_mean_ms": "Mean TTFT, ms",
    "ttft_p99_ms": "p99 TTFT, ms",
    "itl_p99_ms": "p99 inter-token latency, ms",
}
# Text stays text and ids stay the same, which keeps an SVG small and its diffs quiet.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "kvroute", "text.parse_math": False}


def draw(results: Mapping[Point, Summary], title: str, path: Path) -> None:
    """The x axis is the first of users, speed and the pool that differs between runs."""
    varied = [axis for axis in _AXES if len({axis.value(point) for point in results}) > 1]
    x_axis, *others = varied or _AXES[-1:]
    lines: dict[str, dict[float | str, Summary]] = {}
    for point in sorted(results, key=lambda each: (each.crowd or (), each.speed)):
        name = ", ".join([point.policy, *(axis.name.format(axis.value(point)) for axis in others)])
        lines.setdefault(name, {})[x_axis.value(point)] = results[point]
    fields = list(_PANELS)
    fields.remove("itl_p99_ms" if next(iter(results)).crowd else "turns_per_minute")

    # It remarks on every line whose x values, such as "8" and "2+6", could be numbers or dates.
    logging.getLogger("matplotlib").setLevel(logging.WARNING)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 6), layout="constrained")
        figure.suptitle(f"{title}, on simulated workers")
        for axes, field in zip(figure.subplots(2, 2).flat, fields, strict=True):
            _draw_panel(axes, field, lines)
            axes.set_xlabel(x_axis.title)
        handles, names = figure.axes[0].get_legend_handles_labels()
        figure.legend(handles, names, loc="outside lower center", ncols=4, frameon=False)
        try:
            figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}") from error


def _draw_panel(axes: Axes, field: str, lines: dict[str, dict[float | str, Summary]]) -> None:
    for name, points in lines.items():
        values = [getattr(summary, field) for summary in points.values()]
        axes.plot(list(points), values, marker="o", markersize=4, label=name)
    axes.set_title(_PANELS[field], fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    low, high = axes.dataLim.intervaly
    if field == "hit_rate":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if field.endswith("_ms") and high > 10 * low > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(bottom=0)
