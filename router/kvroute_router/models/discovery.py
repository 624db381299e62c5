"""Follows the DNS names of the pool's headless Services."""

import asyncio
import logging
import socket
import time
from typing import NamedTuple

from kvroute_router.workers.dns_members import DnsMembers
from kvroute_router.workers.fleet import Fleet

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 1.0
# What a resolver says of a Service with no pods, or of one that does not exist yet.
_NOTHING_LISTED = (socket.EAI_NONAME, socket.EAI_NODATA)


class DnsName(NamedTuple):
    name: str
    port: int


async def follow_dns(fleet: Fleet, listing: DnsMembers, service: DnsName, is_prefill: bool) -> None:
    """Runs until cancelled. While the resolver fails, its last answer stands."""
    loop, is_failing = asyncio.get_running_loop(), False
    while True:
        try:
            found = await loop.getaddrinfo(service.name, service.port, type=socket.SOCK_STREAM)
        except OSError as error:
            if error.errno in _NOTHING_LISTED:
                listing.update((), service.port, is_prefill)
            elif not is_failing:
                log.warning("cannot resolve %s: %s", service.name, error)
            is_failing = error.errno not in _NOTHING_LISTED
        else:
            is_failing = False
            listing.update((str(address[4][0]) for address in found), service.port, is_prefill)
        fleet.on_listing_changed(time.monotonic())
        await asyncio.sleep(INTERVAL_SECONDS)
