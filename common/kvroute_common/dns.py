"""The addresses behind a DNS name, such as a headless Service's."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from typing import NamedTuple

import click

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 1.0
# What a resolver says of a Service with no pods, or of one that does not exist yet.
_NOTHING_LISTED = (socket.EAI_NONAME, socket.EAI_NODATA)


class DnsName(NamedTuple):
    name: str
    port: int


def parse_dns_name(
    context: click.Context, option: click.Parameter, value: str | None
) -> DnsName | None:
    if value is None:
        return None
    name, _, port = value.rpartition(":")
    labels = name.removesuffix(".").split(".")
    is_name = name.isascii() and all(0 < len(label) < 64 for label in labels)
    if not is_name or "/" in name or not port.isdecimal() or not 0 < int(port) < 65536:
        raise click.BadParameter(f"{value!r} is not NAME:PORT, such as qwen-workers.prod.svc:8000.")
    return DnsName(name, int(port))


async def listings(service: DnsName) -> AsyncIterator[frozenset[str]]:
    """Its addresses, once a second. While the resolver fails, its last answer stands."""
    loop, is_failing, hosts = asyncio.get_running_loop(), False, frozenset[str]()
    while True:
        try:
            found = await loop.getaddrinfo(service.name, service.port, type=socket.SOCK_STREAM)
        except OSError as error:
            if error.errno in _NOTHING_LISTED:
                hosts = frozenset()
            elif not is_failing:
                log.warning("cannot resolve %s: %s", service.name, error)
            is_failing = error.errno not in _NOTHING_LISTED
        else:
            is_failing, hosts = False, frozenset(str(address[4][0]) for address in found)
        yield hosts
        await asyncio.sleep(INTERVAL_SECONDS)
