"""From an engine's ZMQ send, through a sidecar and NATS, until the block is in a router's index."""

import asyncio
import itertools
import statistics
import time
from collections import deque

import zmq

from benchmarks.report import Row
from benchmarks.rig import routers
from benchmarks.rig.load import completion, random_ids, require_success
from benchmarks.rig.probe import observe
from benchmarks.rig.processes import BenchmarkError, Rig, Setup
from benchmarks.rig.publishers import paced
from benchmarks.rig.worker_server import event_frames, removed_event, stored_event
from benchmarks.rig.workers import BLOCK_SIZE, Engine, Pace, set_pace, start_workers
from kvroute_common.hashing import chain, pack_tokens, unpack_hashes

EVENT_BLOCKS, CACHED_EVENTS, SECONDS = 16, 200, 8
IDLE_PER_SECOND, LOADED_PER_SECOND = 5, 200
STREAMS, TOKEN_SECONDS = 100, 0.025


class Events:
    """An engine's event stream. Each batch stores a new prompt and, once full, evicts one."""

    def __init__(self, socket: "zmq.Socket[bytes]") -> None:
        self._socket = socket
        self._sequence, self._names = itertools.count(), itertools.count(1)
        self._cached: deque[list[int]] = deque()

    def send(self) -> tuple[int, float]:
        """Returns the router's hash of the last block, and when it was sent."""
        ids = random_ids(EVENT_BLOCKS * BLOCK_SIZE)
        self._cached.append(list(itertools.islice(self._names, EVENT_BLOCKS)))
        events = [stored_event(self._cached[-1], None, ids)]
        if len(self._cached) > CACHED_EVENTS:
            events.append(removed_event(self._cached.popleft()))
        last_block = unpack_hashes(chain(pack_tokens(ids), BLOCK_SIZE, 0))[-1]
        frames, sent_at = event_frames(next(self._sequence), events), time.monotonic()
        self._socket.send_multipart(frames)
        return last_block, sent_at


async def _median_ms(events: Events, probe_port: int, per_second: int) -> float:
    async with observe(probe_port, "stores") as observed:
        sent = dict([events.send() async for _ in paced(per_second * SECONDS, per_second)])
        await asyncio.sleep(1)
    stored = {block: at for at, hashes in observed.stores for block in unpack_hashes(hashes)}
    if lost := len(sent.keys() - stored.keys()):
        raise BenchmarkError(f"{lost} of {len(sent)} events never reached the index")
    return statistics.median(stored[block] - at for block, at in sent.items()) * 1e3


async def measure(setup: Setup) -> list[Row]:
    async with Rig(setup, "kvroute") as rig:
        with zmq.Context() as context, context.socket(zmq.XPUB) as socket:
            socket.linger = 0
            socket.bind(address := f"tcp://127.0.0.1:{rig.free_port()}")
            engines, nats, probe_port = await start_workers(rig, 1), rig.nats(), rig.free_port()
            await routers.start_sidecar(rig, nats, "sidecar", Engine(engines[0].url, address, ""))
            router = await routers.start_router(rig, nats, 1, probe_port)
            await rig.until(lambda: socket.poll(0), "the sidecar's subscription")
            events = Events(socket)
            events.send()
            await asyncio.sleep(2)
            idle_ms = await _median_ms(events, probe_port, IDLE_PER_SECOND)

            await set_pace(rig, engines, Pace(decode_seconds=TOKEN_SECONDS))
            streams = [completion(" hello", round((SECONDS + 1) / TOKEN_SECONDS))] * STREAMS
            load = asyncio.create_task(router.client.closed_loop(streams, STREAMS, 0.5))
            await asyncio.sleep(0.5)
            loaded_ms = await _median_ms(events, probe_port, LOADED_PER_SECOND)
            require_success(await load)
    what = "Engine event to router index, median"
    note = f"{LOADED_PER_SECOND} event batches a second, and {STREAMS} streams through the router"
    return [
        Row(f"{what}, idle", "ms", idle_ms, 3),
        Row(f"{what}, under load", "ms", loaded_ms, 25, note=note),
    ]
