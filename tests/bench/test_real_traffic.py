"""Real chat traffic through real processes: nats-server, eight mockers, sidecars and a router."""

import asyncio
import json
import sys

import pytest

from support.processes import Processes
from support.stack import Stack

SCALE_DOWN = 32


async def bench(policy, trace, log_folder):
    log_folder.mkdir()
    processes = Processes(log_folder)
    try:
        async with Stack(processes) as stack:
            for _ in range(8):
                stack.add_worker("--cache-tokens", 524_288 // SCALE_DOWN)
            router = stack.add_router("--policy", policy)
            await stack.ready()
            flags = f"--url {router.url} --limit 3000 --scale-down {SCALE_DOWN} --speed 8 --json"
            command = [sys.executable, "-m", "kvroute", "bench", trace, *flags.split()]
            client = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
            output, _ = await client.communicate()
    finally:
        processes.close()
    print(policy, output.decode())
    return json.loads(output)


@pytest.mark.soak
@pytest.mark.timeout(900)
async def test_routing_by_cache_multiplies_the_engines_hit_rate(outside_data, tmp_path):
    trace = outside_data / "traces" / "conversation_trace.jsonl"
    kv, in_turn = [await bench(each, trace, tmp_path / each) for each in ("kv", "round-robin")]
    assert (kv["requests"], kv["failed"], in_turn["failed"]) == (3000, 0, 0)
    assert kv["hit_rate"] >= max(0.17, 2.5 * in_turn["hit_rate"])
