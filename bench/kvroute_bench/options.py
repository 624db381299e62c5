"""The arguments that `bench` shares with `simulate` and `calibrate`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from kvroute_bench.traces import CHUNK_TOKENS, WORKLOADS, Trace, load_trace
from kvroute_common.errors import UserError
from kvroute_common.flags import Number

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_SECONDS = 1500.0
USERS = click.IntRange(1, 10_000)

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
    """Adds `sources`, the arguments of `load_trace`, `seconds` and `as_json`."""
    decorators = [
        click.argument("sources", metavar="TRACE...", nargs=-1, required=True),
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
        click.option(
            "--shared-tokens",
            type=click.IntRange(0, 2**24),
            default=0,
            help="Make the first N tokens of every prompt the same, as a system prompt does.",
        ),
        click.option(
            "--seconds",
            type=Number(0.1, 7 * 86_400),
            help="With --users, how long to run. Figures leave out the first third.  "
            f"[default: {DEFAULT_SECONDS:g}]",
        ),
        click.option("--json", "as_json", is_flag=True, help="Print the results as JSON."),
    ]
    return _decorated(command, decorators)


def endpoint_options(command: F) -> F:
    """Adds `url`, `model` and `api_key`."""
    decorators = [
        click.option(
            "--url", required=True, help="An OpenAI endpoint, such as http://127.0.0.1:8000."
        ),
        click.option(
            "--model", help="The model to ask for.  [default: the first that the endpoint lists]"
        ),
        click.option("--api-key", help="Sent as a bearer token."),
    ]
    return _decorated(command, decorators)


def _decorated(command: F, decorators: list[Any]) -> F:
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def check_folder(path: Path) -> None:
    """For a result that takes minutes to make."""
    if not path.parent.is_dir():
        raise UserError(f"cannot write {path}: there is no folder {path.parent}")


def chosen_trace(sources: tuple[str, ...], options: dict[str, Any], has_users: bool) -> Trace:
    """Takes the arguments of `load_trace` out of `options`."""
    if has_users and options["rate"]:
        raise UserError("--users wait for replies, so they have no --rate; --speed shortens pauses")
    if options["seconds"] and not has_users:
        raise UserError("--seconds needs --users; --limit shortens a trace")
    names = ("limit", "rate", "chunk_tokens", "shared_tokens")
    trace = load_trace(
        *sources, seed=options["seed"], **{name: options.pop(name) for name in names}
    )
    last = trace.requests[-1]
    if not has_users and last.delay_s is not None and last.duration_s is None:
        log.warning("without --users, these sessions' turns do not wait for each other's replies")
    return trace
