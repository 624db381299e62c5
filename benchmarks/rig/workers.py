"""Starts and steers the workers of worker_server.py."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from benchmarks.rig.processes import Rig

BLOCK_SIZE = 16


class Pace(msgspec.Struct, frozen=True):
    """Seconds per token."""

    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    # While true, no stream sends its last token.
    holds_streams_open: bool = False
    # For each prompt, and for each pair of a new token and an earlier one.
    prompt_seconds: float = 0.0
    pair_seconds: float = 0.0


class Stats(msgspec.Struct):
    active_requests: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0
    # Queueing and prefill, summed over requests.
    ttft_seconds: float = 0.0
    prefill_seconds: float = 0.0


class Engine(NamedTuple):
    url: str
    events: str
    replay: str


async def start_workers(rig: Rig, count: int, cache_blocks: int = 32_768) -> list[Engine]:
    ports = [[rig.free_port() for _ in Engine._fields] for _ in range(count)]
    triples = [",".join(map(str, triple)) for triple in ports]
    module = "benchmarks.rig.worker_server"
    rig.spawn_module("workers", module, rig.peers.model, cache_blocks, *triples)
    engines = [
        Engine(f"http://127.0.0.1:{http}", f"tcp://127.0.0.1:{events}", f"tcp://127.0.0.1:{replay}")
        for http, events, replay in ports
    ]
    await rig.until_up(f"{engines[-1].url}/health")
    return engines


async def set_pace(rig: Rig, engines: Sequence[Engine], pace: Pace) -> None:
    for engine in engines:
        body = msgspec.json.encode(pace)
        (await rig.http.post(f"{engine.url}/pace", data=body, raise_for_status=True)).release()


async def total_stats(rig: Rig, engines: Sequence[Engine]) -> Stats:
    each = [msgspec.json.decode(await rig.get(f"{engine.url}/stats")) for engine in engines]
    return Stats(**{field: sum(stats[field] for stats in each) for field in each[0]})
