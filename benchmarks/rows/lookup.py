"""Hash a prompt and match it against 8 workers that hold 64 such prompts each."""

import random
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from benchmarks.peers import SCRIPTS
from benchmarks.report import Row, scaling
from benchmarks.rig.processes import BenchmarkError, Setup
from benchmarks.rig.workers import BLOCK_SIZE
from kvroute_common.hashing import chain, pack_tokens
from kvroute_router.index import new_index

T = TypeVar("T")

WORKERS, PROMPTS, TOKENS, ROUNDS = 8, 512, 8192, 5


def _prompts(tokens: int) -> list[list[int]]:
    """The first eighth is common to all."""
    rng, ids = random.Random(1), list(range(49_152))
    common = rng.choices(ids, k=tokens // 8)
    return [common + rng.choices(ids, k=tokens - len(common)) for _ in range(PROMPTS)]


def _seconds_each(call: Callable[[T], object], arguments: list[T]) -> float:
    rounds = []
    for _ in range(ROUNDS):
        started = time.process_time()
        for argument in arguments:
            call(argument)
        rounds.append(time.process_time() - started)
    return statistics.median(rounds) / len(arguments)


def _our_seconds(prompts: list[list[int]]) -> tuple[float, float]:
    """Per prompt, from a list of ids and from packed ids."""
    index, packed = new_index(), list(map(pack_tokens, prompts))
    holders = [index.open() for _ in range(WORKERS)]
    for number, tokens in enumerate(packed):
        index.store(holders[number % WORKERS], chain(tokens, BLOCK_SIZE, 0))
    if index.match(chain(packed[-1], BLOCK_SIZE, 0)).max() != len(prompts[-1]) // BLOCK_SIZE:
        raise BenchmarkError("a stored prompt did not match in full")
    return (
        _seconds_each(lambda ids: index.match(chain(pack_tokens(ids), BLOCK_SIZE, 0)), prompts),
        _seconds_each(lambda tokens: index.match(chain(tokens, BLOCK_SIZE, 0)), packed),
    )


async def measure(setup: Setup) -> list[Row]:
    prompts = _prompts(TOKENS)
    script = [setup.peers.dynamo_python, SCRIPTS / "dynamo_lookup.py"]
    task = msgspec.msgpack.encode([WORKERS, BLOCK_SIZE, ROUNDS, prompts])
    theirs = float(subprocess.check_output(script, input=task, env={"DYN_LOG": "off"})) * 1e6
    from_list, from_packed = _our_seconds(prompts)
    _, tenth = _our_seconds(_prompts(TOKENS // 10))
    per_token = tenth / (TOKENS // 10) * 1e9, from_packed / TOKENS * 1e9
    what = "Hash and match an 8k-token prompt"
    packed = "ours from packed ids, as the router's tokenizer gives them; Dynamo's from a list"
    return [
        Row(what, "µs", from_packed * 1e6, 0.25, peer="Dynamo", peers_figure=theirs, note=packed),
        Row(f"{what}, both from a list", "µs", from_list * 1e6, peer="Dynamo", peers_figure=theirs),
        scaling("hash and match", "ns a token", *per_token),
    ]
