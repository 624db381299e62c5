"""The index alone, with 1,024 workers: 20 million blocks against 2 million."""

import multiprocessing
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from benchmarks.report import Row, scaling
from benchmarks.rig.processes import BenchmarkError, Setup, memory_bytes
from kvroute_common.wire import HASH_BYTES
from kvroute_router.index import new_index

WORKERS, BLOCKS = 1024, 20_000_000
# A quarter of the workers share each system prompt, and every prompt starts with one.
SYSTEM_PROMPTS, SYSTEM_BLOCKS, PROMPT_BLOCKS = 4, 64, 512
EVENT_BYTES = 64 * HASH_BYTES
OWN_BYTES = (PROMPT_BLOCKS - SYSTEM_BLOCKS) * HASH_BYTES
LOOKUPS_PER_WORKER, ROUNDS, DROPS = 4, 9, 9


class Costs(NamedTuple):
    bytes_per_block: float
    lookup_us: float
    store_ns: float
    drop_ns: float
    longest_call_ms: float


def _costs(blocks: int) -> Costs:
    rng = random.Random(1)
    systems = [rng.randbytes(SYSTEM_BLOCKS * HASH_BYTES) for _ in range(SYSTEM_PROMPTS)]
    caches = [rng.randbytes(-(-blocks // WORKERS) * HASH_BYTES) for _ in range(WORKERS)]
    prompts = [
        systems[worker % SYSTEM_PROMPTS] + cache[number * OWN_BYTES : (number + 1) * OWN_BYTES]
        for worker, cache in enumerate(caches)
        for number in range(LOOKUPS_PER_WORKER)
    ]
    rng.shuffle(prompts)
    before = memory_bytes(os.getpid())
    index, store_seconds, longest = new_index(), 0.0, 0.0
    for worker, cache in enumerate(caches):
        holder, started = index.open(), time.thread_time()
        index.store(holder, systems[worker % SYSTEM_PROMPTS])
        for start in range(0, len(cache), EVENT_BYTES):
            index.store(holder, cache[start : start + EVENT_BYTES])
        store_seconds += (seconds := time.thread_time() - started)
        longest = max(longest, seconds)
    used_bytes, held = memory_bytes(os.getpid()) - before, len(index)

    lookups = []
    for _ in range(ROUNDS):
        started = time.thread_time()
        for prompt in prompts:
            depths = index.match(prompt)
        lookups.append((time.thread_time() - started) / len(prompts))
    if depths.max() != PROMPT_BLOCKS:
        raise BenchmarkError("a stored prompt did not match in full")

    drops = []
    for holder in range(DROPS):
        index.close(holder)
        more, total = True, 0.0
        while more:
            started = time.thread_time()
            more = index.sweep()
            total += (seconds := time.thread_time() - started)
            longest = max(longest, seconds)
        drops.append(total / (held / WORKERS))
    lookup, drop = statistics.median(lookups), statistics.median(drops)
    store = store_seconds / held
    return Costs(used_bytes / held, lookup * 1e6, store * 1e9, drop * 1e9, longest * 1e3)


async def measure(setup: Setup) -> list[Row]:
    # A fresh process each, so that no memory freed earlier hides what the index takes.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        tenth, full = pool.map(_costs, [BLOCKS // 10, BLOCKS])
    what, lookups = "Index of 20M blocks", f"{full.lookup_us:.0f} and {tenth.lookup_us:.0f} µs"
    return [
        Row(f"{what}, 1,024 workers: memory", "bytes a block", full.bytes_per_block, 32),
        Row(f"{what}: lookup, against 2M", "x", full.lookup_us / tenth.lookup_us, 2, note=lookups),
        Row(f"{what}: longest sweep slice or worker's load", "ms", full.longest_call_ms, 20),
        scaling("index memory", "bytes a block", tenth.bytes_per_block, full.bytes_per_block),
        scaling("index store", "ns a block", tenth.store_ns, full.store_ns),
        scaling("dropping a worker", "ns a block", tenth.drop_ns, full.drop_ns),
    ]
