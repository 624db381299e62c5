"""Decides which snapshot pages to ask for, a few at a time, and applies the replies."""

import random
from typing import NamedTuple

from kvroute_common import wire
from kvroute_router.base.metrics import Metrics
from kvroute_router.workers.worker import Target

MAX_DOWNLOADS = 16
# Spread out, so that routers that were refused together do not come back together.
RETRY_SECONDS = (0.1, 0.4)
TIMEOUT_SECONDS = 1.5


class Fetch(NamedTuple):
    """A request for the worker's snapshot subject. Each must get exactly one `on_reply`."""

    target: Target
    worker_id: str
    payload: bytes


class Snapshots:
    def __init__(self, metrics: Metrics, rng: random.Random) -> None:
        self._metrics = metrics
        self._rng = rng
        # The earliest time of each next request. Downloads under way come first.
        self._wanted: dict[Target, float] = {}
        self._continuing: list[Target] = []
        self._downloading: set[Target] = set()

    @property
    def has_work(self) -> bool:
        return bool(self._continuing or self._wanted)

    def want(self, target: Target) -> None:
        if target not in self._wanted and target not in self._downloading:
            self._wanted[target] = 0.0
            self._metrics.resyncs.labels(target.copy.doubt).inc()

    def due(self, now: float) -> list[Fetch]:
        targets, self._continuing = self._continuing, []
        for target, not_before in list(self._wanted.items()):
            if len(self._downloading) >= MAX_DOWNLOADS:
                break
            if target.is_removed or target.worker.is_silent:
                # Its next heartbeat asks again.
                del self._wanted[target]
            elif now >= not_before:
                del self._wanted[target]
                self._downloading.add(target)
                targets.append(target)
        return [Fetch(t, t.worker.id, wire.encode(t.copy.next_request(t.rank))) for t in targets]

    def on_reply(self, fetch: Fetch, payload: bytes | None, now: float) -> None:
        """`payload` is None when the request failed or timed out."""
        target = fetch.target
        page = self._decode(payload)
        if target.is_removed:
            self._downloading.discard(target)
        elif page is None or not target.copy.on_page(page):
            self._downloading.discard(target)
            target.copy.abandon_download()
            self._wanted[target] = now + self._rng.uniform(*RETRY_SECONDS)
            self._metrics.snapshot_failures.inc()
        elif page.page + 1 < page.page_count:
            self._continuing.append(target)
        else:
            self._downloading.discard(target)
            if target.copy.doubt is not None:
                self.want(target)

    def _decode(self, payload: bytes | None) -> wire.SnapshotPage | None:
        if payload is None:
            return None
        try:
            reply = wire.decode_snapshot_reply(payload)
        except wire.MALFORMED:
            self._metrics.dropped_messages.labels("malformed").inc()
            return None
        return reply if isinstance(reply, wire.SnapshotPage) else None
