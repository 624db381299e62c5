"""Prints Dynamo's CPU seconds to hash one prompt and to match it, through its Python bindings.

Reads msgpack [workers, block size, rounds, prompts] from standard input.
"""

import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module

import msgspec


def main() -> None:
    core = import_module("dynamo._core")
    workers, block_size, rounds, prompts = msgspec.msgpack.decode(sys.stdin.buffer.read())
    # Equal ids share one object, as they do on our side.
    shared: dict[int, int] = {}
    prompts = [[shared.setdefault(id_, id_) for id_ in prompt] for prompt in prompts]
    tree, hashed = core.RadixTree(), []
    for number, prompt in enumerate(prompts):
        hashed.append(core.compute_block_hash_for_seq(prompt, block_size))
        parent, blocks = 0, []
        for tokens_hash in hashed[-1]:
            parent = hash((parent, tokens_hash)) & (2**63 - 1)
            blocks.append({"block_hash": parent, "tokens_hash": tokens_hash})
        event = {"event_id": number, "data": {"stored": {"parent_hash": None, "blocks": blocks}}}
        tree.apply_event(number % workers, msgspec.json.encode(event))
    assert max(tree.find_matches(hashed[-1]).scores.values()) == len(hashed[-1])

    def seconds_per_call(call: Callable[[list[int]], object], arguments: list[list[int]]) -> float:
        started = time.process_time()
        for argument in arguments:
            call(argument)
        return (time.process_time() - started) / len(arguments)

    timed = [
        seconds_per_call(lambda ids: core.compute_block_hash_for_seq(ids, block_size), prompts)
        + seconds_per_call(tree.find_matches, hashed)
        for _ in range(rounds)
    ]
    print(statistics.median(timed))


if __name__ == "__main__":
    main()
