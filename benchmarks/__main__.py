import os
import platform
import resource
import shutil
import sys
import time
import traceback
from pathlib import Path

import click
import uvloop

from benchmarks import peers, report
from benchmarks.report import Row
from benchmarks.rig.processes import Setup
from benchmarks.rows import (
    cost,
    events,
    fleet,
    index,
    lookup,
    models,
    picker,
    routing,
    sidecar,
    streams,
    turns,
)
from kvroute_common import hashing
from kvroute_router.index import IMPLEMENTATION

GROUPS = {
    "cost": cost.measure,
    "turns": turns.measure,
    "conversations": turns.measure_many,
    "ttft-2": routing.at_speed_2,
    "ttft-4": routing.at_speed_4,
    "long-prefixes": routing.with_long_prefixes,
    "replicas": routing.with_three_routers,
    "picker": picker.measure,
    "lookup": lookup.measure,
    "index": index.measure,
    "fleet": fleet.measure,
    "models": models.measure,
    "sidecar": sidecar.measure,
    "events": events.measure,
    "streams": streams.measure,
}
FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


def conditions(repeat: int) -> dict[str, str]:
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    return {
        "machine": f"{os.cpu_count()} cores of {cpu.strip().lstrip(': ') or platform.machine()}",
        "load average at the start": f"{os.getloadavg()[0]:.1f}",
        "Python": platform.python_version(),
        "index": IMPLEMENTATION,
        "hashing": hashing.IMPLEMENTATION,
        "peers": f"Dynamo {peers.DYNAMO_VERSION}, vllm-router {peers.VLLM_ROUTER_VERSION}",
        "runs": str(repeat),
    }


@click.command(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.argument("groups", nargs=-1, type=click.Choice(list(GROUPS)))
@click.option(
    "--trace",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Mooncake's conversation_trace.jsonl, which ttft-2, ttft-4 and replicas replay.",
)
@click.option("--peers", "peers_folder", type=FOLDER, default=".tools/peers", help="Install here.")
@click.option("--out", type=FOLDER, default=".cache/bench", help="Write results and logs here.")
@click.option("--repeat", type=click.IntRange(1, 99), default=1, help="Runs, for a median.")
def main(
    groups: tuple[str, ...], trace: Path | None, peers_folder: Path, out: Path, repeat: int
) -> None:
    """Measure kvroute against its speed targets, on Linux. With no group named, all run.

    The exit status is 1 if a group could not be measured. A missed target is only printed.

    \b
    Examples:
      python -m benchmarks --trace conversation_trace.jsonl
      python -m benchmarks cost lookup --repeat 3
    """
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    found, rows, failed = conditions(repeat), [], False
    for name in groups or GROUPS:
        setup, started = Setup(peers.Peers(peers_folder), out / "logs" / name, trace), time.time()
        shutil.rmtree(setup.logs, ignore_errors=True)
        try:
            runs = [uvloop.run(GROUPS[name](setup)) for _ in range(repeat)]
            rows += report.median_rows(runs)
        except Exception as error:
            failed = True
            setup.logs.mkdir(parents=True, exist_ok=True)
            (setup.logs / "failure.log").write_text(traceback.format_exc())
            cause = " ".join([repr(error), *getattr(error, "__notes__", [])])
            rows.append(Row(name, "", None, note=f"{cause}; logs are in {setup.logs}"))
        click.echo(f"{name}: {time.time() - started:.0f} s", err=True)
    heading = "; ".join(f"{key}: {value}" for key, value in found.items())
    text = f"{heading}\n\n{report.markdown(rows)}\n"
    click.echo(text)
    out.mkdir(parents=True, exist_ok=True)
    stem = "-".join(["results", *groups])
    (out / f"{stem}.md").write_text(text)
    (out / f"{stem}.json").write_bytes(report.as_json(found, rows))
    sys.exit(failed)


if __name__ == "__main__":
    main()
