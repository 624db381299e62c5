"""The demo's comparison: coding agents on a pool that is too small, with and without kvroute.

It runs in virtual time. A live router cannot be sped up, since it decides by pauses and waits in
real seconds, and a sped-up pool would measure how busy this machine is.
"""

import asyncio
import os
import sys
from collections.abc import Callable, Mapping
from subprocess import DEVNULL, PIPE

import msgspec

from kvroute_bench.options import DEFAULT_SECONDS
from kvroute_bench.progress import LOGGED_STEPS, progress_bar
from kvroute_bench.report import Summary, aligned
from kvroute_common.errors import UserError

USERS = 80
WORKERS = 4
CACHE_TOKENS = 2**20
SECONDS = DEFAULT_SECONDS
# Each policy, and its row's name.
POLICIES = {"kv": "kvroute", "least-loaded": "least-loaded", "round-robin": "round-robin"}


def _arguments() -> str:
    return f"simulate coding --users {USERS} --workers {WORKERS} --cache-tokens {CACHE_TOKENS}"


async def compare() -> dict[str, Summary]:
    """A process for each policy, so that they use every core and leave this one free to serve."""
    with progress_bar("Simulating", len(POLICIES) * LOGGED_STEPS) as step:
        async with asyncio.TaskGroup() as group:
            runs = {policy: group.create_task(_simulate(policy, step)) for policy in POLICIES}
    return {policy: run.result() for policy, run in runs.items()}


async def _simulate(policy: str, step: Callable[[], None]) -> Summary:
    arguments = f"{_arguments()} --seconds {SECONDS} --policy {policy} --json --log-level error"
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-Pm", "kvroute", *arguments.split()),
        stdin=DEVNULL,
        stdout=PIPE,
        stderr=PIPE,
        env={name: value for name, value in os.environ.items() if not name.startswith("KVROUTE_")},
        # A file named as the workload would be read in its place.
        cwd=os.path.dirname(__file__),
        # Ctrl-C is for this process, which then ends the others.
        start_new_session=True,
    )
    assert process.stdout and process.stderr
    try:
        said = b""
        while progress := await process.stderr.read(4096):
            said = (said + progress)[-4096:]
            for _ in range(progress.count(b"%")):
                step()
        output = await process.stdout.read()
        if status := await process.wait():
            raise UserError(f"simulate ended with {status}: {said.decode(errors='replace')}")
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    summary = msgspec.json.decode(output, type=dict[str, Summary])[policy]
    # Readers of --json expect this key. A simulated client is never late.
    summary.send_lag_max_ms = 0.0
    return summary


def introduction() -> str:
    return (
        f"{USERS} coding agents share {WORKERS} GPUs, whose caches cannot hold all their"
        " conversations.\n"
        f"This simulates {SECONDS / 60:g} minutes of that, with kvroute and with two ordinary load"
        " balancers.\n"
        "The routing code is real. The sessions are generated, and the GPUs' timing is an\n"
        "estimate for Llama 3.1 8B on an H100.\n"
    )


def conclusion(results: Mapping[str, Summary]) -> str:
    rows = results.values()
    turns = {policy: summary.turns_per_minute or 0.0 for policy, summary in results.items()}
    table = aligned(
        [
            ["", *(POLICIES[policy] for policy in results)],
            ["turns a minute", *(f"{each:.0f}" for each in turns.values())],
            ["cache hits", *(f"{each.hit_rate or 0:.0%}" for each in rows)],
            ["median wait", *(_seconds(each.ttft_p50_ms) for each in rows)],
            ["slowest 1%", *(_seconds(each.ttft_p99_ms) for each in rows)],
        ]
    )
    gain = turns.pop("kv") / max(turns.values())
    return "\n".join(
        [
            *table,
            "A turn is one request and its reply. Its wait lasts until the first token.",
            "",
            f"With kvroute the same GPUs finish {gain:.1f} times as many turns.",
            "It holds some turns back so that the others stay cached, and those wait long.",
            f"To vary it: kvroute {_arguments()}",
        ]
    )


def _seconds(milliseconds: float | None) -> str:
    return f"{(milliseconds or 0) / 1000:.1f} s"
