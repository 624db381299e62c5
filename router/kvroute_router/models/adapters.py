"""Follows `--adapters-file`, so that a pool knows its adapters' names while no worker runs."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

from kvroute_common.adapter_file import read_adapters
from kvroute_router.workers.fleet import Fleet

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 1.0


async def follow_adapters(fleet: Fleet, file: Path, others: Sequence[str]) -> None:
    """Runs until cancelled. While the file is wrong, its last names stand."""
    known: dict[str, str] = {}
    problem = ""
    while True:
        try:
            listed, problem = read_adapters(file), ""
        except ValueError as error:
            if str(error) != problem:
                log.warning("%s", error)
            listed, problem = known, str(error)
        if listed != known:
            known = listed
            fleet.name_adapters([*others, *known])
        await asyncio.sleep(INTERVAL_SECONDS)
