"""Follows the DNS names of the pool's headless Services."""

import time

from kvroute_common.dns import DnsName, listings
from kvroute_router.workers.dns_members import DnsMembers
from kvroute_router.workers.fleet import Fleet


async def follow_dns(fleet: Fleet, listing: DnsMembers, service: DnsName, is_prefill: bool) -> None:
    """Runs until cancelled."""
    async for hosts in listings(service):
        listing.update(hosts, service.port, is_prefill)
        fleet.on_listing_changed(time.monotonic())
