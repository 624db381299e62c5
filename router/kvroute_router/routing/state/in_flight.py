"""What this router has in flight: its load on each target, and the blocks that it awaits."""

from kvroute_router.base.timers import AtTime
from kvroute_router.routing.state.pending_blocks import PendingBlocks, PendingIndex
from kvroute_router.workers.loads import LoadTable
from kvroute_router.workers.worker import Target


class InFlight:
    def __init__(self, table: LoadTable) -> None:
        self.table = table
        # Other routers' pending blocks are here too.
        self.pending = PendingIndex()
        self.open_leases = 0
        self.loaded_targets: dict[Target, None] = {}
        # This router's own, with what to call when the engine reports the last block.
        self.awaited: dict[Target, dict[PendingBlocks, AtTime]] = {}
        # Whether other routers have yet to hear of a change.
        self.has_news = False

    def charge(
        self, target: Target, requests: int, prefill: int, context: int, pairs: int = 0
    ) -> None:
        """Negative amounts release."""
        target.own_requests += requests
        target.own_prefill_tokens += prefill
        target.own_prefill_pairs += pairs
        target.own_context_tokens += context
        self.table.add(target.slot, requests, prefill, context, pairs)
        if requests or prefill:
            self.has_news = True
            self.open_leases += requests
            if target.own_requests:
                self.loaded_targets[target] = None
            else:
                del self.loaded_targets[target]

    def expect(self, blocks: PendingBlocks, on_reported: AtTime) -> None:
        self.pending.add(blocks)
        self.awaited.setdefault(blocks.target, {})[blocks] = on_reported

    def withdraw(self, blocks: PendingBlocks) -> None:
        self.pending.remove(blocks)
        awaited = self.awaited[blocks.target]
        del awaited[blocks]
        if not awaited:
            del self.awaited[blocks.target]
        self.has_news = True

    def on_stored(self, target: Target, hashes: bytes, now: float) -> None:
        if awaited := self.awaited.get(target):
            for on_reported in [call for p, call in awaited.items() if p.last_hash in hashes]:
                on_reported(now)
