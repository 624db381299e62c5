"""Runs many seeds: `PYTHONPATH=tests python -m simulation 10000 [FIRST_SEED]`."""

import logging
import sys
import time
from collections import Counter

from simulation.world import World


def main(count, first=0):
    # One seed is being debugged, and shows its log.
    logging.basicConfig(level=logging.INFO if count == 1 else logging.ERROR)
    seen, failed, started = Counter(), 0, time.process_time()
    for seed in range(first, first + count):
        try:
            seen += World(seed).simulate().seen
        except AssertionError as error:
            failed += 1
            print(f"seed {seed}: {error}", flush=True)
    print(", ".join(f"{name} {number}" for name, number in sorted(seen.items())))
    print(f"{count - failed} passed, {failed} failed, {time.process_time() - started:.0f} s of CPU")
    return bool(failed)


sys.exit(main(*map(int, sys.argv[1:])))
