"""`kvroute calibrate`."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

import click
import msgspec
import uvloop

from kvroute_bench.calibration.fit import Decode, Fit, Point, Prefill, fit
from kvroute_bench.calibration.probe import Probe
from kvroute_bench.live.endpoint import connect
from kvroute_bench.live.stream import RequestFailed
from kvroute_bench.options import check_folder, endpoint_options
from kvroute_bench.progress import progress_bar
from kvroute_common.errors import UserError
from kvroute_common.flags import Number

_STEPS = 100
_REQUEST_TIMEOUT_S = 600
_POOR_FIT = 0.2


@click.command()
@endpoint_options
@click.option(
    "--output",
    required=True,
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write the profile to this JSON file.",
)
@click.option(
    "--seconds",
    type=Number(1, 86_400),
    default=180.0,
    help="About how long to measure. More time allows longer prompts, and more repeats.",
)
def command(url: str, model: str | None, api_key: str | None, output: Path, seconds: float) -> None:
    """Measure one idle engine, and write its timing as a file for --profile.

    It sends long random prompts, which push everything else out of the engine's cache.

    \b
    Examples:
      kvroute calibrate --url http://127.0.0.1:8001 --output mine.json
      kvroute simulate coding --users 40 --profile mine.json
    """
    check_folder(output)

    async def measure(on_reply: Callable[[], None]) -> tuple[dict[Point, float], str]:
        async with connect(url, model, api_key, _REQUEST_TIMEOUT_S) as endpoint:
            probe = Probe(endpoint, seconds, on_reply)
            try:
                measured_ms = await probe.measure()
            except RequestFailed as error:
                raise UserError(f"a request to {endpoint.base} failed: {error}") from error
            return measured_ms, (
                f"measured: {endpoint.model.id}, in {probe.rounds} rounds. Reloads and transfers "
                "are the default profile's estimates"
            )

    with progress_bar("measuring", _STEPS) as step:
        started_at, shown = time.monotonic(), 0

        def show(share: float) -> None:
            nonlocal shown
            while shown < share * _STEPS:
                shown += 1
                step()

        measured_ms, source = uvloop.run(
            measure(lambda: show(min(0.99, (time.monotonic() - started_at) / seconds)))
        )
        show(1)

    fitted = fit(measured_ms, source)
    profile = msgspec.json.format(msgspec.json.encode(fitted.timing)).decode()
    # First, so that a full disk does not lose the measurement.
    click.echo(f"{_report(fitted, measured_ms)}\n{profile}")
    try:
        output.write_text(f"{profile}\n", encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}") from error
    click.echo(f"Use it with --profile {output}")


def _report(fitted: Fit, measured_ms: Mapping[Point, float]) -> str:
    lines = [f"{'':38}{'measured ms':>12}{'fitted':>10}{'error':>8}"]
    errors: dict[str, list[float]] = {}
    for point in sorted(measured_ms, key=lambda each: (_kind(each), each)):
        ms, fitted_ms = measured_ms[point], fitted.total_ms(point)
        errors.setdefault(_kind(point), []).append(abs(fitted_ms / ms - 1))
        lines.append(f"{_name(point):38}{ms:12,.1f}{fitted_ms:10,.1f}{fitted_ms / ms - 1:+8.1%}")
    lines.append("")
    lines += [
        f"{kind}: median error {median(each):.1%}, worst {max(each):.1%}"
        for kind, each in errors.items()
    ]
    if any(median(each) > _POOR_FIT for each in errors.values()):
        lines.append("That is a poor fit. Is this one engine, with no other traffic?")
    lines.append(
        f"Outside its passes the server takes {fitted.request_ms:.1f} ms a request and "
        f"{1000 * fitted.prompt_token_ms:.2f} ms for 1,000 tokens, which the profile leaves out."
    )
    return "\n".join(lines)


def _kind(point: Point) -> str:
    if isinstance(point, Decode):
        return "Decoding"
    return "TTFT of sizes kept out of the fit" if point.is_check else "TTFT"


def _name(point: Point) -> str:
    if isinstance(point, Prefill):
        mark = " (check)" if point.is_check else ""
        return f"{point.new_tokens:,} tokens on {point.cached_tokens:,} cached{mark}"
    return f"a pass of {point.requests}, over {point.context_tokens:,} tokens"
