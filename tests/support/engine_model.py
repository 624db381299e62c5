"""A small engine that knows its own cache, as the oracle for what routers should believe."""

from collections import Counter, deque

import msgspec
from xxhash import xxh3_64_intdigest

from kvroute_common.hashing import chain, pack_tokens, root_seed, unpack_hashes
from kvroute_common.wire import Tier
from kvroute_sidecar.regroup import hashed_block_size

END_MARKER = [b"", b"", b"\xff" * 8, b""]


def frames(seq, payload):
    return [b"", seq.to_bytes(8, "big"), payload]


class RankModel:
    """One rank of one engine process. A page is named by its salt and its whole prefix.

    With pages of one token it is a radix cache, like SGLang's: it merges copies and evicts leaves.
    Otherwise it is like vLLM: it keeps copies, evicts any block, and offloads some to the host.
    """

    def __init__(self, rng, page_size=4, capacity=40, buffer_steps=10_000, rank=0, hash_seed=0):
        self.rng, self.page_size, self.capacity = rng, page_size, capacity
        self.rank, self.hash_seed = rank, hash_seed
        self.is_radix = page_size == 1
        self.device, self.host = Counter(), set()
        self.log = deque(maxlen=buffer_steps)
        self.next_seq = self.computed_tokens = self.requests = 0

    def run(self, tokens, salt=None, skip_cache=False):
        """Returns the frames that it publishes, or None."""
        size = self.page_size
        pages = [(salt, tuple(tokens[:end])) for end in range(size, len(tokens) + 1, size)]
        hit = next((i for i, page in enumerate(pages) if page not in self.device), len(pages))
        if skip_cache and not self.is_radix:
            hit = 0
        self.requests += 1
        self.computed_tokens += len(tokens) - hit * size
        events = self._evict(self.device.total() + len(pages) - hit - self.capacity, pages[:hit])
        if new := pages[hit:]:
            self.device.update(new)
            events.append(self._stored(new, pages[hit - 1] if hit else None))
        if self.is_radix:
            for page in reversed(pages):
                self.device[page] = self.device.pop(page)
        return self.publish(events) if events else None

    def evict(self, count):
        events = self._evict(count, ())
        return self.publish(events) if events else None

    def clear(self):
        self.device.clear()
        return self.publish([{"type": "AllBlocksCleared"}])

    def publish(self, events):
        payload = msgspec.msgpack.encode([self.rng.random(), events, self.rank])
        self.log.append((self.next_seq, payload))
        self.next_seq += 1
        return frames(*self.log[-1])

    def replay(self, start):
        return [[b"", *frames(*batch)] for batch in self.log if batch[0] >= start] + [END_MARKER]

    def truth(self):
        """The hashes that an exact index holds, by tier, computed from the prompts alone."""
        size = hashed_block_size(self.page_size)

        def ours(pages):
            return {
                unpack_hashes(chain(pack_tokens(prefix), size, root_seed(None, salt)))[-1]
                for salt, prefix in pages
                if len(prefix) % size == 0
            }

        return {Tier.DEVICE: ours(self.device), Tier.HOST: ours(self.host)}

    def _evict(self, count, in_use):
        in_use = set(in_use)
        free = [page for page in self.device.elements() if page not in in_use]
        count = max(0, min(count, len(free)))
        if self.is_radix:
            for page in free[:count]:
                del self.device[page]
            return [self._removed(free[:count][::-1], "GPU")] if count else []
        events = []
        for page in self.rng.sample(free, count):
            if self.rng.random() < 0.2:
                events.append(self._toggle_on_host(page))
            self.device[page] -= 1
            if not self.device[page]:
                del self.device[page]
            events.append(self._removed([page], "GPU"))
        return events

    def _toggle_on_host(self, page):
        if page in self.host:
            self.host.remove(page)
            return self._removed([page], "CPU")
        self.host.add(page)
        return ["BlockStored", [self._hash(page)], None, [], 0, None, "CPU"]

    def _hash(self, page):
        return xxh3_64_intdigest(msgspec.msgpack.encode(page), self.hash_seed)

    def _removed(self, pages, medium):
        return ["BlockRemoved", [self._hash(page) for page in pages], medium]

    def _stored(self, pages, parent):
        salt, prefix = pages[-1]
        event = {
            "type": "BlockStored",
            "block_hashes": [self._hash(page) for page in pages],
            "parent_block_hash": parent and self._hash(parent),
            "token_ids": prefix[-len(pages) * self.page_size :],
            "block_size": self.page_size,
            "medium": "GPU",
        }
        if salt and self.is_radix:
            event["cache_salt"] = salt
        elif salt and not parent:
            event["extra_keys"] = [[salt]] + [None] * (len(pages) - 1)
        return event


def held(fleet, target, tier, among):
    """Which of these blocks a router's index has, and how many it has in all."""
    if tier not in target.copy.holders:
        return set(), 0
    holder = target.copy.holders[tier]
    found = {block for block in among if fleet.index.match(block.to_bytes(8, "little"))[holder]}
    return found, fleet.index.digest(holder)[0]
