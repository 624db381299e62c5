"""Runs kvroute unchanged, and reports from inside it what cannot be seen from outside.

Usage: probe PORT KVROUTE_ARGUMENT...

It observes only while a client is connected to PORT, so the rest of the time it costs nothing.
"""

import asyncio
import os
import sys
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any
from unittest.mock import patch

import msgspec
import uvloop

from kvroute.main import main
from kvroute_router import index

TICK_SECONDS = 0.001


class Observed(msgspec.Struct):
    longest_stall_seconds: float = 0.0
    # When each batch of hashes had been stored, by the monotonic clock that all processes share.
    stores: list[tuple[float, bytes]] = []


@asynccontextmanager
async def observe(port: int, what: str) -> AsyncIterator[Observed]:
    """`what` is "stalls" or "stores". The result is filled in when the block ends."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{what}\n".encode())
    await reader.readline()
    result = Observed()
    try:
        yield result
        writer.write_eof()
        found = msgspec.msgpack.decode(await reader.read(), type=Observed)
        result.longest_stall_seconds, result.stores = found.longest_stall_seconds, found.stores
    finally:
        writer.close()


async def _watch_stalls(observed: Observed) -> None:
    """Time in which the kernel gave the core to another process is not the router's stall."""
    with open("/proc/thread-self/schedstat", "rb") as schedstat:

        def seconds_not_preempted() -> float:
            while True:
                before, now = os.pread(schedstat.fileno(), 100, 0).split()[1], time.monotonic()
                if os.pread(schedstat.fileno(), 100, 0).split()[1] == before:
                    return now - int(before) / 1e9

        last = seconds_not_preempted()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            previous, last = last, seconds_not_preempted()
            observed.longest_stall_seconds = max(observed.longest_stall_seconds, last - previous)


class Probe:
    def __init__(self, port: int) -> None:
        self._port = port
        self._run, self._new_index = uvloop.run, index.new_index
        self._indexes: list[index.BlockIndex] = []

    def new_index(self) -> index.BlockIndex:
        self._indexes.append(self._new_index())
        return self._indexes[-1]

    def run(self, command: Coroutine[Any, Any, object]) -> object:
        async def probed() -> object:
            async with await asyncio.start_server(self._serve, "127.0.0.1", self._port):
                return await command

        return self._run(probed())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        observed, what = Observed(), await reader.readline()
        watch = _watch_stalls if what == b"stalls\n" else self._watch_stores
        task = asyncio.create_task(watch(observed))
        await asyncio.sleep(0)
        writer.write(b"\n")
        await reader.read()
        await asyncio.sleep(2 * TICK_SECONDS)
        task.cancel()
        writer.write(msgspec.msgpack.encode(observed))
        writer.close()

    async def _watch_stores(self, observed: Observed) -> None:
        blocks = self._indexes[0]
        store = blocks.store

        def timed_store(holder: int, hashes: bytes) -> None:
            store(holder, hashes)
            observed.stores.append((time.monotonic(), bytes(hashes)))

        with patch.object(blocks, "store", timed_store):
            await asyncio.Event().wait()


if __name__ == "__main__":
    probe = Probe(int(sys.argv.pop(1)))
    with patch("uvloop.run", probe.run), patch.object(index, "new_index", probe.new_index):
        main()
