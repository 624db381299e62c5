"""`kvroute doctor`: says whether an engine or a router can route by cache, and if not, why."""

import asyncio
import sys
from pathlib import Path
from typing import get_args
from urllib.parse import urlsplit

import click

from kvroute.doctor.client import Client
from kvroute.doctor.engine import EngineOptions, examine_engine
from kvroute.doctor.findings import Finding, report
from kvroute.doctor.router import examine_router
from kvroute_common.errors import UserError
from kvroute_common.wire import Engine
from kvroute_router.prompts.request import WRONG_SHAPE


def _base_url(context: click.Context, parameter: click.Parameter, value: str) -> str:
    url = value if "://" in value else f"http://{value}"
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise click.BadParameter("expected an address such as http://127.0.0.1:8000")
    return url.rstrip("/").removesuffix("/v1")


async def _examine(url: str, options: EngineOptions) -> list[Finding]:
    async with Client(url, options.api_key, options.timeout_seconds) as client:
        try:
            return await examine_router(client) or await examine_engine(client, options)
        except WRONG_SHAPE as error:
            raise UserError(f"the server's answers are not an engine's: {error!r}") from error


@click.command()
@click.argument("url", callback=_base_url)
@click.option("--engine", type=click.Choice(get_args(Engine)), help="Detected if left out.")
@click.option("--events", metavar="ZMQ_ADDR", help="Connect to the engine's KV events here.")
@click.option("--events-bind", metavar="ZMQ_ADDR", help="Listen here, if the engine connects.")
@click.option("--tokenizer", metavar="ID_OR_DIR", help="The router's. Defaults to the engine's.")
@click.option("--chat-template", type=click.Path(path_type=Path), help="The router's, if any.")
@click.option("--engine-api-key", metavar="KEY", help="The key that the engine asks for.")
@click.option(
    "--timeout-seconds",
    type=click.IntRange(1, 3600),
    default=60,
    help="How long to wait for each answer.",
)
@click.option(
    "--events-seconds",
    type=click.IntRange(1, 3600),
    default=5,
    help="How long to wait for KV events after the test prompt.",
)
def command(
    url: str,
    engine: Engine | None,
    events: str | None,
    events_bind: str | None,
    tokenizer: str | None,
    chat_template: Path | None,
    engine_api_key: str | None,
    timeout_seconds: int,
    events_seconds: int,
) -> None:
    """Check that an engine or a router can route by cache.

    URL is an engine, or a router's admin port. An engine is sent a few short prompts; a router is
    only read. The exit status is 1 if there is a problem.

    \b
    Examples:
      kvroute doctor http://127.0.0.1:8001 --events tcp://127.0.0.1:5557
      kvroute doctor http://127.0.0.1:8001 --tokenizer Qwen/Qwen3-8B --chat-template mine.jinja
      kvroute doctor http://127.0.0.1:9000
    """
    if events and events_bind:
        raise click.UsageError("give --events or --events-bind, not both")
    options = EngineOptions(
        engine=engine,
        events=events,
        events_bind=events_bind,
        tokenizer=tokenizer,
        chat_template=chat_template,
        api_key=engine_api_key,
        timeout_seconds=timeout_seconds,
        events_seconds=events_seconds,
    )
    findings = asyncio.run(_examine(url, options))
    click.echo(report(findings))
    sys.exit(any(finding.verdict == "problem" for finding in findings))
