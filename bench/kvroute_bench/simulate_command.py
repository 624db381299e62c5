"""`kvroute simulate`."""

import logging
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from kvroute_bench.options import (
    DEFAULT_SECONDS,
    USERS,
    WORKLOADS_HELP,
    CommaSeparated,
    check_folder,
    chosen_trace,
    trace_options,
)
from kvroute_bench.progress import progress_bar
from kvroute_bench.report import Summary, format_json, format_table
from kvroute_bench.sim.blocks import tokenized
from kvroute_bench.sim.scenario import Elasticity, Pool, RemovalOrder, Scenario
from kvroute_bench.sim.sizing import MAX_WORKERS, fewest_workers
from kvroute_bench.sim.sweep import Point, Sweep, by_policy, labelled
from kvroute_bench.traces import Trace
from kvroute_bench.traces.users import Crowd
from kvroute_common.errors import UserError
from kvroute_common.flags import Number
from kvroute_mocker.profiles import host_cache_option, profile_option
from kvroute_operator.spec import Autoscaling
from kvroute_router.prompts import load_encoder
from kvroute_router.routing.policies import POLICIES, load_policy
from kvroute_router.routing.settings import RoutingSettings

# Real prompts share prefixes at any length, so a log gets vLLM's own block size.
LOG_BLOCK_SIZE = 16
CHART_SUFFIXES = (".svg", ".png", ".pdf")


class PoolType(click.ParamType[Pool]):
    name = "pool"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Pool:
        count = click.IntRange(1, MAX_WORKERS)
        return Pool(*(count.convert(each, param, ctx) for each in value.split("+", 1)[::-1]))


class AutoscalingType(click.ParamType[Autoscaling]):
    name = "key=value[,...]"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> Autoscaling:
        fields = dict(pair.strip().partition("=")[::2] for pair in value.split(","))
        known = [field.encode_name for field in msgspec.structs.fields(Autoscaling)]
        if unknown := fields.keys() - known:
            self.fail(f"{min(unknown)!r} is not one of {', '.join(known)}.", param, ctx)
        try:
            autoscaling = msgspec.convert(fields, Autoscaling, strict=False)
        except msgspec.ValidationError as error:
            self.fail(str(error), param, ctx)
        if not autoscaling.min_replicas <= autoscaling.max_replicas <= MAX_WORKERS:
            self.fail(f"maxReplicas must be from minReplicas to {MAX_WORKERS}.", param, ctx)
        return autoscaling


@click.command(epilog=WORKLOADS_HELP)
@trace_options
@click.option(
    "--policy",
    "policies",
    type=CommaSeparated(click.STRING, "name"),
    default="kv,round-robin",
    help=f"Policies to compare: {', '.join(POLICIES)} or one that you installed.",
)
@click.option(
    "--workers",
    "pools",
    type=CommaSeparated(PoolType(), "n"),
    default="8",
    help="Pool sizes to try. 2+6 is two prefill workers and six decode workers.",
)
@click.option(
    "--speed",
    "speeds",
    type=CommaSeparated(Number(0.001, 1e6), "x"),
    default="1",
    help="Loads to try, as multiples of the trace's rate. With --users, it divides their pauses.",
)
@click.option(
    "--users",
    type=CommaSeparated(USERS, "n"),
    help="Numbers of users to try. Each plays one session after another, and waits for replies.",
)
@profile_option
@click.option(
    "--cache-tokens", type=click.IntRange(1, 2**32), default=524_288, help="Each worker's KV cache."
)
@host_cache_option
@click.option(
    "--block-size",
    type=click.IntRange(1, 2**16),
    help=f"Tokens in a KV block.  [default: the trace's; {LOG_BLOCK_SIZE} for a log of requests]",
)
@click.option(
    "--worker-speeds",
    type=CommaSeparated(Number(0.01, 1000), "x", keeps_repeats=True),
    default="1",
    help="Workers' speeds, given out in turn: 1,0.5 makes every other worker half as fast.",
)
@click.option("--routers", type=click.IntRange(1, 64), default=1, help="Router replicas.")
@click.option("--stream/--no-stream", "is_streaming", default=True, help="Stream the answers.")
@click.option("--queue/--no-queue", default=True, help="Hold requests for a saturated worker.")
@click.option("--admission/--no-admission", default=True, help="Hold requests for cache room.")
@click.option("--learn-speed/--no-learn-speed", default=True, help="Learn each worker's speed.")
@click.option(
    "--ttft-target-ms",
    type=Number(1, 1e7),
    help="Find the fewest workers whose p90 TTFT is within this, starting from --workers.",
)
@click.option(
    "--autoscale",
    type=AutoscalingType(),
    help="Fields of a RoutedModel's `autoscaling`, such as maxReplicas=12,targetKvUsage=0.6. "
    "--workers is then the starting size.",
)
@click.option(
    "--startup-seconds",
    type=Number(0, 3600),
    default=120.0,
    help="With --autoscale, how long a new worker takes to load.",
)
@click.option(
    "--remove",
    type=click.Choice(get_args(RemovalOrder)),
    default="coldest",
    help="With --autoscale, the worker that a scale-down removes.",
)
@click.option("--tokenizer", default="builtin", help="For a log of requests: a model id or folder.")
@click.option(
    "--chat-template",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="For a log of requests: a Jinja file, in place of the tokenizer's own.",
)
@click.option(
    "--chart",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Draw the results in this SVG, PNG or PDF file.",
)
def command(
    sources: tuple[str, ...],
    policies: list[str],
    pools: list[Pool],
    speeds: list[float],
    users: list[int] | None,
    ttft_target_ms: float | None,
    chart: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Replay a trace through the real routing code and simulated engines, in virtual time.

    TRACE is a JSON Lines file, in Mooncake's format or with one OpenAI request a line. Several
    files are played together. Every combination of --policy, --workers, --speed and --users is run.

    \b
    Examples:
      kvroute simulate chat --policy kv,least-loaded,round-robin
      kvroute simulate coding --users 24,48,80 --workers 4 --cache-tokens 1048576
      kvroute simulate trace.jsonl --speed 1,2,3,4 --chart sweep.svg
      kvroute simulate trace.jsonl --ttft-target-ms 1000
      kvroute simulate long --policy kv --workers 8,2+6,4+4
      kvroute simulate day --policy kv --workers 2 --autoscale maxReplicas=12
    """
    for policy in policies:
        load_policy(policy)
    if chart:
        _check_chart(chart)
    if ttft_target_ms and (options["autoscale"] or len(pools) > 1 or pools[0].prefill_workers):
        raise UserError("--ttft-target-ms needs a single count in --workers, and no --autoscale")
    if not logging.getLogger().isEnabledFor(logging.DEBUG):
        # Simulated workers come and go by the hundred, and a sweep tries pools that are too small.
        logging.getLogger("kvroute_router").setLevel(logging.ERROR)

    sweep = Sweep(*_prepare(chosen_trace(sources, options, bool(users)), options))
    seconds = options["seconds"] or DEFAULT_SECONDS
    crowds: list[Crowd | None] = [Crowd(count, seconds) for count in users] if users else [None]
    points = [
        Point(policy, pool, speed, crowd)
        for pool, speed, crowd, policy in product(pools, speeds, crowds, policies)
    ]
    if ttft_target_ms:
        points = [_sized(sweep, point, ttft_target_ms) for point in points]
    results = {point: sweep.run(point) for point in points}

    if as_json:
        click.echo(format_json(by_policy(results)))
    else:
        if ttft_target_ms:
            click.echo(f"The fewest workers for a p90 TTFT within {ttft_target_ms:,g} ms:")
        click.echo(format_table(labelled(results, name_pools=bool(ttft_target_ms))))
    if chart:
        from kvroute_bench.sim.chart import draw

        draw(results, Path(sources[0]).name, chart)


def _check_chart(path: Path) -> None:
    """Before the runs, which may take minutes."""
    if find_spec("matplotlib") is None:
        raise UserError("--chart needs matplotlib: pip install 'kvroute[chart]'")
    if path.suffix.lower() not in CHART_SUFFIXES:
        raise UserError(f"--chart must end in one of {', '.join(CHART_SUFFIXES)}")
    check_folder(path)


def _prepare(trace: Trace, options: dict[str, Any]) -> tuple[Trace, Scenario]:
    is_log = trace.requests[0].logged is not None
    block_size = options["block_size"] or (LOG_BLOCK_SIZE if is_log else trace.chunk_tokens)
    if options["cache_tokens"] < block_size:
        raise UserError(f"--cache-tokens must hold at least one block of {block_size} tokens")
    if is_log:
        encoder = load_encoder(options["tokenizer"], options["chat_template"])
        with progress_bar("tokenizing", len(trace.requests)) as step:
            trace = tokenized(trace, encoder, block_size, step)

    routing = RoutingSettings(admission=options["admission"], learn_speed=options["learn_speed"])
    if not options["queue"]:
        routing = replace(routing, queue_requests=0)
    elasticity = None
    if options["autoscale"]:
        elasticity = Elasticity(options["autoscale"], options["startup_seconds"], options["remove"])
        routing = replace(routing, wake_seconds=elasticity.startup_s + routing.queue_seconds)
    return trace, Scenario(
        cache_tokens=options["cache_tokens"],
        host_cache_tokens=options["host_cache_tokens"],
        timing=options["timing"],
        block_size=block_size,
        worker_speeds=tuple(options["worker_speeds"]),
        routers=options["routers"],
        routing=routing,
        is_streaming=options["is_streaming"],
        elasticity=elasticity,
        seed=options["seed"],
    )


def _sized(sweep: Sweep, start: Point, ttft_target_ms: float) -> Point:
    def run(workers: int) -> Summary:
        return sweep.run(start._replace(pool=Pool(workers)))

    try:
        return start._replace(pool=Pool(fewest_workers(run, ttft_target_ms, start.pool.workers)))
    except UserError as error:
        raise UserError(f"with the policy {start.policy}, {error}") from error
