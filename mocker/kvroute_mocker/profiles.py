"""Timing profiles by name or from a file, and the flags that `mocker` and `simulate` share."""

import json
from pathlib import Path
from typing import Any

import click
import msgspec

from kvroute_common.errors import UserError
from kvroute_mocker.core import DEFAULT_TIMING, Timing

DEFAULT_PROFILE = "llama-8b-h100"
MAX_PROFILE_BYTES = 2**16

PROFILES = {
    DEFAULT_PROFILE: DEFAULT_TIMING,
    # Scaled from the above: 8.8 times the weights, 5 times the attention and 2.5 times the KV,
    # over four GPUs, with a fifth added to the weights' share for their all-reduce.
    "llama-70b-4xh100": Timing(
        pass_ms=16.0,
        prefill_token_ms=0.058,
        prefill_pair_ms=1.2e-6,
        decode_context_token_ms=2.7e-5,
        reload_token_ms=0.0021,
        transfer_token_ms=0.0131,
        source="estimated: Llama 3.1 70B in bf16 on four H100s",
    ),
}


def load_profile(name: str) -> Timing:
    """`name` is built in, or a JSON file. What a file leaves out is the default profile's."""
    if name in PROFILES:
        return PROFILES[name]
    try:
        with Path(name).open("rb") as file:
            content = file.read(MAX_PROFILE_BYTES + 1)
    except FileNotFoundError:
        raise UserError(f"{name} is neither a file nor a profile ({', '.join(PROFILES)})") from None
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}") from error
    try:
        if len(content) > MAX_PROFILE_BYTES:
            raise ValueError(f"it is over {MAX_PROFILE_BYTES:,} bytes")
        # Unlike msgspec's, this parser takes a byte-order mark and UTF-16.
        timing = msgspec.convert(json.loads(content), Timing, strict=False)
        if not timing.pass_ms:
            raise ValueError("give pass_ms and prefill_pair_ms in place of bases and squares")
        return timing
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise UserError(f"{name} is not a profile in JSON: {error}") from error


def _loaded(context: click.Context, option: click.Parameter, name: Any) -> Timing:
    return load_profile(name)


profile_option = click.option(
    "--profile",
    "timing",
    metavar="NAME|FILE",
    default=DEFAULT_PROFILE,
    callback=_loaded,
    help=f"The engine's timing: {' or '.join(PROFILES)}, which are estimates, or a file from "
    "`kvroute calibrate`.",
)
host_cache_option = click.option(
    "--host-cache-tokens",
    type=click.IntRange(0, 2**36),
    default=0,
    help="A tier in host memory behind each GPU cache, which reloads what the GPU has evicted.",
)
