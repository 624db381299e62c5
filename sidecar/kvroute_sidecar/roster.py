"""Decides which of the engines that DNS lists are followed, and which get no new requests."""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import inf

from kvroute_common.hosts import one_family

# Each costs a connection to NATS, and a few sockets for every rank.
MAX_ENGINES = 256
# Time for the requests of an engine that is no longer listed, yet still runs, to end.
LINGER_SECONDS = 300.0
# Resolvers' caches can disagree for a moment.
MIN_LINGER_SECONDS = 3.0


@dataclass
class Member:
    was_ready: bool = False
    unlisted_at: float = inf
    is_withdrawn: bool = False


@dataclass
class Roster:
    members: dict[str, Member] = field(default_factory=dict)
    left_out: int = 0

    def update(
        self, listed: Collection[str], ready: Collection[str], up: Collection[str], now: float
    ) -> None:
        """`ready` are the hosts that their owner calls ready, and `up` those that we found well.

        DNS is slower than a health check. So an engine need not wait to be called ready, but one
        that has lost the title is withdrawn: that is the only sign that it is about to be stopped.
        """
        for host, member in list(self.members.items()):
            member.unlisted_at = inf if host in listed else min(member.unlisted_at, now)
            if now - member.unlisted_at >= (LINGER_SECONDS if host in up else MIN_LINGER_SECONDS):
                del self.members[host]
            # The next engine at its address starts afresh.
            member.was_ready = host in up and (member.was_ready or host in ready)
            member.is_withdrawn = host not in listed or (member.was_ready and host not in ready)
        new = [host for host in one_family(listed) if host not in self.members]
        room = MAX_ENGINES - len(self.members)
        self.members |= {host: Member() for host in new[:room]}
        self.left_out = len(new[room:])
