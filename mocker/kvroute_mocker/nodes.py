"""A worker that spans nodes. As with a real engine, it needs every process to start and to run."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from kvroute_common.errors import UserError, system_cause
from kvroute_common.serving import until_one_ends

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.2
CONNECT_SECONDS = 2

Serve = Callable[[asyncio.Event], Coroutine[Any, Any, None]]


async def _until_closed(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(OSError):
        while await reader.read(1):
            pass


@dataclass(frozen=True)
class Node:
    count: int
    rank: int
    leader_host: str
    leader_port: int

    async def run(self, serve: Serve, stop: asyncio.Event) -> None:
        if self.rank >= self.count:
            raise UserError(f"--node-rank must be less than --nnodes, which is {self.count}")
        if self.count == 1:
            await serve(stop)
        elif self.rank == 0:
            await self._lead(serve, stop)
        else:
            await until_one_ends(stop.wait(), self._follow())

    async def _follow(self) -> None:
        log.info("joining %s:%d as node %d", self.leader_host, self.leader_port, self.rank)
        while True:
            try:
                async with asyncio.timeout(CONNECT_SECONDS):
                    reader, writer = await asyncio.open_connection(
                        self.leader_host, self.leader_port
                    )
                break
            except OSError:
                await asyncio.sleep(RETRY_SECONDS)
        with contextlib.closing(writer):
            await _until_closed(reader)
        raise UserError("the leader has gone")

    async def _lead(self, serve: Serve, stop: asyncio.Event) -> None:
        joined, whole, lost = 1, asyncio.Event(), asyncio.Event()

        async def on_follower(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            nonlocal joined
            joined += 1
            if joined == self.count:
                whole.set()
            with contextlib.closing(writer), contextlib.suppress(asyncio.CancelledError):
                await _until_closed(reader)
            lost.set()

        async def serve_when_whole() -> None:
            await until_one_ends(whole.wait(), stop.wait())
            if not stop.is_set():
                await serve(stop)

        async def fail_when_lost() -> None:
            await lost.wait()
            raise UserError("a follower has gone")

        try:
            server = await asyncio.start_server(on_follower, self.leader_host, self.leader_port)
        except OSError as error:
            address = f"{self.leader_host}:{self.leader_port}"
            raise UserError(
                f"cannot listen on {address}: {system_cause(error) or error}"
            ) from error
        log.info("waiting for %d nodes", self.count)
        with contextlib.closing(server):
            await until_one_ends(serve_when_whole(), fail_when_lost())
