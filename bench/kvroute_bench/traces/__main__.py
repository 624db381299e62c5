"""`python -m kvroute_bench.traces`: writes a generated workload out, for other tools to replay."""

import json

import click

from kvroute_bench.options import WORKLOADS_HELP
from kvroute_bench.traces import WORKLOADS, load_trace
from kvroute_common.flags import Number


@click.command(epilog=WORKLOADS_HELP)
@click.argument("workload", metavar="TRACE", type=click.Choice(list(WORKLOADS)))
@click.option("--limit", type=click.IntRange(1, 5_000_000), help="How many requests.")
@click.option("--rate", type=Number(0.001, 1e6), help="Mean requests a second.")
@click.option("--seed", type=int, default=0, help="Seeds the workload.")
def export(workload: str, limit: int | None, rate: float | None, seed: int) -> None:
    """Print a workload in Mooncake's format."""
    for request in load_trace(workload, limit=limit, rate=rate, seed=seed).requests:
        row = {
            "timestamp": round(1000 * request.arrival_s),
            "input_length": request.prompt_tokens,
            "output_length": request.output_tokens,
            "hash_ids": request.chunks,
        }
        if request.session is not None:
            delay_ms = round(1000 * (request.delay_s or 0))
            row |= {"session_id": request.session, "delay": delay_ms}
        click.echo(json.dumps(row))


if __name__ == "__main__":
    export()
