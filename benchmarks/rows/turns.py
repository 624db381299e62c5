"""What long conversations cost a router: CPU for one more turn, and memory for many at once."""

import asyncio
import random

from benchmarks.report import Row
from benchmarks.rig import routers
from benchmarks.rig.load import Request, Vocabulary, conversation, require_success
from benchmarks.rig.processes import MIB, Rig, Setup, cpu_seconds, memory_bytes
from benchmarks.rig.routers import VLLM_ROUTER
from benchmarks.rig.workers import BLOCK_SIZE, start_workers, total_stats

WORKERS = 4
MESSAGES, MESSAGE_TOKENS = 99, 1000
CONVERSATIONS, TURNS = 8, 6
MANY_CONVERSATIONS, BURST = 1000, 250


def _turn(messages: list[str], number: int) -> Request:
    return conversation(messages[: MESSAGES + 2 * number])


async def _turn_cost(setup: Setup, name: str, start: routers.Start) -> tuple[float, str]:
    words = Vocabulary(setup.peers.model)
    chats = [
        [words.code(MESSAGE_TOKENS) for _ in range(MESSAGES + 2 * TURNS)]
        for _ in range(CONVERSATIONS)
    ]
    async with Rig(setup, name) as rig:
        engines = await start_workers(rig, WORKERS, cache_blocks=65_536)
        router = await start(rig, engines)
        await asyncio.sleep(1)

        async def take_turn(number: int) -> None:
            turns = (_turn(messages, number) for messages in chats)
            require_success(await router.client.closed_loop(turns, 4))

        await take_turn(0)
        await asyncio.sleep(1)
        first, before = await total_stats(rig, engines), cpu_seconds(router.pid)
        for number in range(1, TURNS + 1):
            await take_turn(number)
        seconds = cpu_seconds(router.pid) - before
        last = await total_stats(rig, engines)
    count, tokens = CONVERSATIONS * TURNS, last.prompt_tokens - first.prompt_tokens
    hit_rate = (last.hit_tokens - first.hit_tokens) / tokens
    return seconds / count * 1e6, f"{tokens // count:,} tokens, {hit_rate:.0%} cached"


async def measure(setup: Setup) -> list[Row]:
    ours, note = await _turn_cost(setup, "kvroute", routers.kvroute)
    theirs, their_note = await _turn_cost(setup, "vllm-router", routers.vllm_router)
    what = "Router CPU for one more turn of a 100k-token chat"
    note = f"{note}; the peer's: {their_note}"
    return [Row(what, "µs", ours, 0.1, peer=VLLM_ROUTER, peers_figure=theirs, note=note)]


async def measure_many(setup: Setup) -> list[Row]:
    """The pool holds every conversation, so a turn that misses has moved."""
    words = Vocabulary(setup.peers.model)
    stock = [words.text(MESSAGE_TOKENS) for _ in range(4 * MESSAGES)]
    openings = [words.text(MESSAGE_TOKENS) for _ in range(MANY_CONVERSATIONS)]
    chats = [[opening, *random.sample(stock, MESSAGES + 1)] for opening in openings]
    first_tokens = MESSAGES * MESSAGE_TOKENS
    async with Rig(setup, "kvroute") as rig:
        blocks = MANY_CONVERSATIONS * first_tokens // BLOCK_SIZE
        engines = await start_workers(rig, WORKERS, cache_blocks=blocks)
        router = await routers.kvroute(rig, engines)
        require_success(await router.client.closed_loop((_turn(c, 0) for c in chats), 4))
        await asyncio.sleep(1)
        before = await total_stats(rig, engines)
        burst = [_turn(messages, 1) for messages in chats[:: MANY_CONVERSATIONS // BURST]]
        require_success(await router.client.closed_loop(burst, BURST))
        hit_tokens = (await total_stats(rig, engines)).hit_tokens - before.hit_tokens
        peak = memory_bytes(router.pid, "VmHWM")
    moved = max(0, BURST - hit_tokens // first_tokens)
    many = f"{MANY_CONVERSATIONS:,} conversations of 100k tokens"
    return [
        Row(f"Router's peak memory, {many}", "MiB", peak / MIB, 1024),
        Row(f"Turns that change worker, in a burst of {BURST}", "turns", moved, 0),
    ]
