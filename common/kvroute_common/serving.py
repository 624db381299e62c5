"""What every long-running command does: run a loop, listen on a port, stop on a signal."""

import asyncio
import contextlib
import resource
import signal
import ssl
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop
from aiohttp import web

from kvroute_common.errors import UserError, system_cause

T = TypeVar("T")

# Thousands of clients may connect at once; the kernel caps this at its own limit.
BACKLOG = 4096


def run_until_signalled(main: Callable[[asyncio.Event], Coroutine[Any, Any, T]]) -> T:
    """Runs `main(stop)` on uvloop. SIGTERM or SIGINT sets `stop`; a second signal cancels."""

    async def supervised() -> T:
        stop = asyncio.Event()
        task = asyncio.create_task(main(stop))

        def on_signal() -> None:
            if stop.is_set():
                task.cancel()
            stop.set()

        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, on_signal)
        return await task

    raise_file_limit()
    try:
        return uvloop.run(supervised())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


async def until_one_ends(*jobs: Coroutine[Any, Any, object]) -> None:
    """Cancels the others, and raises what the one raised."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in ended:
        task.result()


async def listen(
    runner: web.BaseRunner, host: str, port: int, tls: ssl.SSLContext | None = None
) -> int:
    """Sets `runner` up and binds it. Returns the port, which the kernel picks if given 0."""
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=BACKLOG, ssl_context=tls).start()
    except (OSError, UnicodeError) as error:
        await runner.cleanup()
        cause = system_cause(error) or error
        raise UserError(f"cannot listen on {host}:{port}: {cause}") from error
    return int(runner.addresses[0][1])


def raise_file_limit() -> int:
    """Returns how many files this process may now have open. The usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
