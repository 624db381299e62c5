"""Writes flags.md and metrics.md in reference/, from the code. `make generate` runs it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import click
from prometheus_client.metrics_core import Metric

from kvroute.main import COMMANDS, load_command
from kvroute_common.bus.memory import MemoryBus
from kvroute_common.status import PoolStatus
from kvroute_router.admin.gauges import Gauges
from kvroute_router.admin.totals import Totals
from kvroute_router.base.body_budget import BodyBudget
from kvroute_router.base.metrics import Metrics
from kvroute_router.requests.usage import Usage
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.core import SidecarCore
from kvroute_sidecar.server import SidecarMetrics

NOTICE = "<!-- Written by `make generate`. Edit the code, not this file. -->"


def _row(*cells: str) -> str:
    escaped = (" ".join(cell.split()).replace("|", "\\|") for cell in cells)
    return f"| {' | '.join(escaped)} |"


def flags() -> Iterator[str]:
    yield "# Flags\n"
    yield "Every flag can also be set as `KVROUTE_<FLAG>`: `--admin-port` is `KVROUTE_ADMIN_PORT`."
    listed_under: dict[tuple[str, str], str] = {}
    for name, (_, summary) in COMMANDS.items():
        command = load_command(name)
        context = click.Context(command, show_default=True)
        usage = " ".join(command.collect_usage_pieces(context))
        yield f"\n## kvroute {name}\n\n{summary} Usage: `kvroute {name} {usage}`\n"
        yield "| flag | meaning |\n|---|---|"
        repeated: dict[str, list[str]] = {}
        for option in command.params:
            if isinstance(option, click.Option) and (record := option.get_help_record(context)):
                first = listed_under.setdefault(record, name)
                if first == name:
                    yield _row(f"`{record[0]}`", record[1])
                else:
                    repeated.setdefault(first, []).append(f"`{option.opts[0]}`")
        for first, names in repeated.items():
            yield f"\nAs for [{first}](#kvroute-{first}): {', '.join(names)}."


def _metric_table(families: Iterable[Metric], labels: dict[str, tuple[str, ...]]) -> Iterator[str]:
    yield "| metric | type | labels | meaning |\n|---|---|---|---|"
    for family in families:
        name = family.name + ("_total" if family.type == "counter" else "")
        names = labels.get(family.name) or getattr(family, "_labelnames", ())
        yield _row(f"`{name}`", family.type, ", ".join(names), family.documentation)


def metrics() -> Iterator[str]:
    yield "# Metrics\n\n## Router\n"
    yield "On the admin port, with the usual process metrics as `kvroute_process_*`.\n"
    router = Metrics()
    totals = Totals(Usage(), BodyBudget(0, 0))
    gauges = Gauges(PoolStatus(router=""), [], {}, 0, False, 0)
    yield from _metric_table(
        [*router.registry.collect(), *gauges.collect(), *totals.collect()], router.label_names
    )
    yield "\n## Sidecar\n"
    config = SidecarConfig(pool="p", worker_id="w", engine_url="http://127.0.0.1")
    core = SidecarCore(config, epoch=1, now=0)
    yield from _metric_table(SidecarMetrics(core, MemoryBus()).collect(), {})


def pages() -> dict[Path, str]:
    return {
        Path(__file__).parent / f"reference/{page.__name__}.md": "\n".join([NOTICE, *page(), ""])
        for page in (flags, metrics)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
