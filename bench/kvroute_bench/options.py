"""The arguments that `bench` and `simulate` share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from kvroute_bench.traces import CHUNK_TOKENS, WORKLOADS
from kvroute_common.flags import Number

F = TypeVar("F", bound=Callable[..., Any])

WORKLOADS_HELP = "\b\nTRACE can also name a generated workload:\n" + "\n".join(
    f"  {name:7} {workload.summary}" for name, workload in WORKLOADS.items()
)


class CommaSeparated(click.ParamType[list[Any]]):
    def __init__(self, item: click.ParamType[Any], name: str, keeps_repeats: bool = False) -> None:
        self._keeps_repeats = keeps_repeats
        self._item = item
        self.name = f"{name}[,{name}...]"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[Any]:
        items = (self._item.convert(each.strip(), param, ctx) for each in str(value).split(","))
        return list(items if self._keeps_repeats else dict.fromkeys(items))


def trace_options(command: F) -> F:
    """Adds `source`, `limit`, `rate`, `seed`, `chunk_tokens` and `as_json`."""
    decorators = [
        click.argument("source", metavar="TRACE"),
        click.option(
            "--limit",
            type=click.IntRange(1, 5_000_000),
            help="Take only the first N requests, or generate N.",
        ),
        click.option(
            "--rate",
            type=Number(0.001, 1e6),
            help="Mean requests a second, in place of the trace's own; --speed multiplies it.",
        ),
        click.option("--seed", type=int, default=0, help="Seeds whatever is drawn at random."),
        click.option(
            "--trace-block-size",
            "chunk_tokens",
            type=click.IntRange(1, 2**16),
            default=CHUNK_TOKENS,
            help="Tokens that each of a Mooncake row's hash_ids stands for.",
        ),
        click.option("--json", "as_json", is_flag=True, help="Print the results as JSON."),
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command
