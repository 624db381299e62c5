"""`kvroute bench`."""

import contextlib
import logging
import resource
import sys
from typing import Any, get_args

import click
import uvloop

from kvroute_bench.live import replay
from kvroute_bench.live.bodies import PromptForm
from kvroute_bench.live.replay import MAX_IN_FLIGHT
from kvroute_bench.options import (
    DEFAULT_SECONDS,
    USERS,
    WORKLOADS_HELP,
    chosen_trace,
    endpoint_options,
    trace_options,
)
from kvroute_bench.progress import progress_bar
from kvroute_bench.report import Summary, format_json, format_table
from kvroute_bench.traces.users import CROWD_STEPS, Crowd
from kvroute_common.flags import Number

log = logging.getLogger(__name__)

_NOTABLE_LAG_MS = 1000


@click.command(epilog=WORKLOADS_HELP)
@trace_options
@endpoint_options
@click.option(
    "--speed",
    type=Number(0.001, 1e6),
    default=1.0,
    help="Send this many times faster. With --users, it divides their pauses.",
)
@click.option(
    "--users",
    type=USERS,
    help="This many users each play one session after another, and wait for replies.",
)
@click.option(
    "--scale-down",
    type=click.IntRange(1, 2**16),
    default=1,
    help="Divide prompt and output lengths by this power of two, to suit smaller caches.",
)
@click.option(
    "--prompts",
    "form",
    type=click.Choice(get_args(PromptForm)),
    default="text",
    help="Send generated prompts as completions of text or token ids, or as chat messages.",
)
@click.option(
    "--prompt-seed",
    type=int,
    help="Repeat the generated prompts of another run.  [default: new ones, so caches start cold]",
)
@click.option(
    "--ignore-eos/--no-ignore-eos",
    default=True,
    help="Make generated requests run to their full length. Not every server accepts it.",
)
@click.option(
    "--timeout-seconds",
    "timeout_s",
    type=Number(0.001, 86_400),
    default=600.0,
    help="Count a request as failed after this long.",
)
def command(
    sources: tuple[str, ...],
    users: int | None,
    as_json: bool,
    url: str,
    speed: float,
    scale_down: int,
    **sending: Any,
) -> None:
    """Replay a trace against any OpenAI endpoint, and report hit rate and latency.

    TRACE is a JSON Lines file, in Mooncake's format or with one OpenAI request a line. Several
    files are played together. The exit status is 1 if any request fails.

    \b
    Examples:
      kvroute bench chat --url http://127.0.0.1:8000 --limit 500
      kvroute bench conversation_trace.jsonl --url http://127.0.0.1:8000 --speed 3 --json
      kvroute bench coding --url http://127.0.0.1:8000 --users 24 --seconds 600
    """
    trace = chosen_trace(sources, sending, bool(users)).scaled_down(scale_down).sped_up(speed)
    seconds = sending.pop("seconds") or DEFAULT_SECONDS
    crowd = Crowd(users, seconds) if users else None
    if crowd and trace.requests[0].logged:
        log.warning(
            "a log is sent as it is, so --users who play the same session hit each other's cache; "
            "`kvroute simulate` gives each play its own text"
        )
    _allow_open_files(2 * MAX_IN_FLIGHT)
    label = f"{len(trace.requests):,} requests over {trace.duration_s:,.0f} s"
    steps = len(trace.requests)
    if crowd:
        label, steps = f"{users:,} users for {seconds:,g} s", CROWD_STEPS
    with progress_bar(label, steps) as step:
        summary = uvloop.run(replay(trace, url, crowd=crowd, on_done=step, **sending))
    _explain_gaps(summary)
    click.echo(format_json(summary) if as_json else format_table({"endpoint": summary}))
    if summary.failed:
        sys.exit(1)


def _allow_open_files(count: int) -> None:
    """Every stream is a socket, and shells often start with a limit of 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _explain_gaps(summary: Summary) -> None:
    if summary.hit_rate is None and summary.failed < summary.requests:
        log.warning(
            "no hit rate: no answer gave usage.prompt_tokens_details.cached_tokens; start vLLM "
            "with --enable-prompt-tokens-details or SGLang with --enable-cache-report"
        )
    if (lag_ms := summary.send_lag_max_ms or 0) > _NOTABLE_LAG_MS:
        log.warning("requests went out up to %.1f s late: lower --speed", lag_ms / 1000)
