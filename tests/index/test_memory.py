"""Nothing stays behind. Each scenario runs in a process of its own, whose memory is measured."""

import json
import os
import subprocess
import sys

import pytest

from support.processes import need_proc

MIB = 2**20
PRELUDE = """
import json, random, resource
from kvroute_router.index import new_index

def memory(field=1):
    return int(open("/proc/self/statm").read().split()[field]) * resource.getpagesize()

def sweep():
    while index.sweep():
        pass

index, rng = new_index(), random.Random(1)
"""


def run(scenario, native=True):
    need_proc()
    environment = {**os.environ, "KVROUTE_NATIVE": str(int(native))}
    command = [sys.executable, "-c", PRELUDE + scenario]
    return json.loads(subprocess.check_output(command, env=environment))


STORE_AND_REMOVE = """
chains = [rng.randbytes(8 * 1000) for _ in range(1000)]
holders = [index.open() for _ in range(8)]
before = memory()
for number, chain in enumerate(chains):
    index.store(holders[number % 8], chain)
full, full_blocks = memory() - before, len(index)
for number, chain in enumerate(chains):
    index.remove(holders[number % 8], chain)
digests = [index.digest(holder) for holder in holders]
print(json.dumps([full_blocks, len(index), digests, full, memory() - before]))
"""


@pytest.mark.parametrize("native", [True, False])
def test_a_million_blocks_removed_parents_first_leave_nothing(native):
    full_blocks, left_blocks, digests, _, _ = run(STORE_AND_REMOVE, native)
    assert (full_blocks, left_blocks) == (1_000_000, 0)
    assert digests == [[0, 0]] * 8


def test_the_native_index_gives_its_memory_back():
    *_, full_bytes, left_bytes = run(STORE_AND_REMOVE.replace("range(1000)", "range(5000)"))
    assert full_bytes < 32 * 5_000_000
    assert left_bytes < full_bytes / 4


REPLACE_WORKERS = """
shared, holders, samples = rng.randbytes(8 * 500), [], []
for _ in range(100):
    leaving, holders = holders, [index.open() for _ in range(4)]
    for holder in holders:
        index.store(holder, shared[: 8 * rng.randrange(500)] + rng.randbytes(8 * 2500))
    for holder in leaving:
        index.close(holder)
    sweep()
    samples.append(memory())
for holder in holders:
    index.close(holder)
sweep()
print(json.dumps([len(index), len(index.match(shared)), samples]))
"""


@pytest.mark.parametrize("native", [True, False])
def test_memory_levels_off_while_workers_are_replaced(native):
    left_blocks, holder_numbers, samples = run(REPLACE_WORKERS, native)
    assert (left_blocks, holder_numbers) == (0, 8)
    assert max(samples[50:]) - max(samples[:50]) < 2 * MIB


EXHAUST = """
holder, blocks = index.open(), rng.randbytes(8 * 4_000_000)
resource.setrlimit(resource.RLIMIT_AS, (memory(field=0) + 50 * 2**20, -1))
try:
    index.store(holder, blocks)
except MemoryError:
    stored = index.digest(holder)[0]
index.close(holder)
sweep()
print(json.dumps([stored, len(index)]))
"""


def test_exhausted_memory_is_an_error_from_which_the_index_recovers():
    stored_blocks, left_blocks = run(EXHAUST)
    assert 1_000_000 < stored_blocks < 4_000_000
    assert left_blocks == 0
