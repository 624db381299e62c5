"""What many models cost one router, and what a flooded one costs another."""

import asyncio
import itertools
import json
from collections.abc import Sequence

import msgspec

from benchmarks.report import Row
from benchmarks.rig.load import Client, Request, Vocabulary, chat, require_success
from benchmarks.rig.processes import MIB, Rig, Setup, cpu_seconds, memory_bytes
from benchmarks.rig.publishers import paced
from benchmarks.rig.routers import Router
from benchmarks.rig.workers import BLOCK_SIZE, Pace, set_pace, start_workers
from kvroute_common import wire
from kvroute_common.bus import Bus
from kvroute_common.bus.nats import NatsBus
from kvroute_common.bus.settings import parse_servers
from kvroute_common.subjects import Subjects

MODELS = 50
ROUNDS, REQUESTS = 4, 1000
FLOOD_CLIENTS, PROBES, PROBES_PER_SECOND = 1000, 500, 50


def _for_model(request: Request, number: int) -> Request:
    body = {**msgspec.json.decode(request.body), "model": f"m{number}"}
    return request._replace(body=msgspec.json.encode(body))


async def _beat(bus: Bus, name: str, urls: Sequence[str], workers: int) -> None:
    """Sidecars with no events: each model is one of `urls`, under a URL for each worker."""
    rank = wire.RankState(0, 1, 0, capacity_blocks=32_768)
    empty = wire.encode(wire.SnapshotPage(1, 1, 0, 0, 1))
    for model in range(len(urls)):
        await bus.serve(Subjects(f"{name}{model}").snapshot("w")[:-1] + "*", lambda _: empty)
    while True:
        async for number in paced(workers + 1, workers / wire.HEARTBEAT_SECONDS):
            model, worker = number % len(urls), f"w{number}"
            beat = wire.Heartbeat(
                worker,
                f"{urls[model]}/as/{worker}",
                "vllm",
                (rank,),
                models=(f"m{model}",),
                block_size=BLOCK_SIZE,
            )
            if bus.connected and number < workers:
                await bus.publish(Subjects(f"{name}{model}").worker(worker), wire.encode(beat))


async def _router(rig: Rig, nats: str, name: str, models: int, workers: int) -> Router:
    pools = [{"pool": f"{name}{n}", "min-workers": workers // models} for n in range(models)]
    port, admin_port = rig.free_port(), rig.free_port()
    pid = rig.spawn_module(
        name,
        "kvroute",
        *("router", "--nats", nats, "--tokenizer", rig.peers.model),
        *("--models", rig.write(f"{name}.json", json.dumps({"pools": pools}))),
        *("--port", port, "--admin-port", admin_port),
    )
    await rig.until_up(f"http://127.0.0.1:{admin_port}/readyz")
    return Router(pid, Client(rig.http, f"http://127.0.0.1:{port}"))


async def _p99_ms(router: Router, words: Vocabulary) -> float:
    sent = [
        asyncio.create_task(router.client.send(_for_model(chat(words.text(20)), 1)))
        async for _ in paced(PROBES, PROBES_PER_SECOND)
    ]
    answers = require_success(await asyncio.gather(*sent))
    return 1000 * sorted(answer.ttft_seconds for answer in answers)[PROBES * 99 // 100]


async def measure(setup: Setup) -> list[Row]:
    words = Vocabulary(setup.peers.model)
    async with Rig(setup, "kvroute") as rig, asyncio.TaskGroup() as group:
        nats, (fast, slow) = rig.nats(), await start_workers(rig, 2)
        bus = NatsBus(parse_servers(nats))
        await bus.start()
        # Every model has two workers, so the router of many also hears many more heartbeats.
        plans = {"one": [fast.url], "many": [fast.url] * MODELS, "two": [slow.url, fast.url]}
        beats = [
            group.create_task(_beat(bus, name, urls, 2 * len(urls))) for name, urls in plans.items()
        ]
        routers = {
            name: await _router(rig, nats, name, len(urls), 2 * len(urls))
            for name, urls in plans.items()
        }
        added_bytes = memory_bytes(routers["many"].pid) - memory_bytes(routers["one"].pid)

        spent = {"one": 0.0, "many": 0.0}
        for _, name in itertools.product(range(ROUNDS), spent):
            router, models = routers[name], len(plans[name])
            chats = [_for_model(chat(words.text(20)), n % models) for n in range(REQUESTS)]
            before = cpu_seconds(router.pid)
            require_success(await router.client.closed_loop(chats, 16))
            spent[name] += (cpu_seconds(router.pid) - before) * 1e6 / (ROUNDS * REQUESTS)

        router = routers["two"]
        quiet_ms = await _p99_ms(router, words)
        await set_pace(rig, [slow], Pace(prefill_seconds=1e-4))
        flood = itertools.cycle([_for_model(chat(words.text(2000)), 0) for _ in range(2000)])
        flooding = group.create_task(router.client.closed_loop(flood, FLOOD_CLIENTS, 10))
        flooded_ms = await _p99_ms(router, words)
        for task in (*beats, flooding):
            task.cancel()
        await bus.close()
    return [
        Row(
            f"Router CPU per short request, {MODELS} models",
            "µs",
            spent["many"],
            1.1,
            peer="one model",
            peers_figure=spent["one"],
        ),
        Row("Memory for each further model", "MiB", added_bytes / (MODELS - 1) / MIB),
        Row(
            "Rise in p99 TTFT while another model is flooded",
            "ms",
            flooded_ms - quiet_ms,
            20,
            note=f"from {quiet_ms:.1f} ms",
        ),
    ]
