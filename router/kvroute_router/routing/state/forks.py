"""Tells a prefix that many conversations open with from one conversation's own history.

A prompt forks where it leaves what the pool has cached. A conversation's turns each fork further
on, while all who share a system prompt fork at its end. Time plays no part, so neither does the
request rate.
"""

from collections import Counter, deque

from kvroute_common.wire import HASH_BYTES

REMEMBERED_FORKS = 8192
# A prefix earns one more copy for this many conversations.
CONVERSATIONS_PER_COPY = 2
# A long one needs more: each pays for this many tokens of a copy, and a share of its own length.
PAID_TOKENS = 6144
PAID_SHARE = 1 / 4
# And it gets at most this many times its fair number, or every document would be copied.
MAX_SHARE_RATIO = 2


class Forks:
    def __init__(self) -> None:
        self._recent: deque[bytes] = deque()
        self._counts: Counter[bytes] = Counter()

    def record(self, hashes: bytes, depth: int) -> None:
        """The pool had `depth` blocks of this prompt."""
        if block := _last_shared(hashes, depth):
            self._recent.append(block)
            self._counts[block] += 1
            if len(self._recent) > REMEMBERED_FORKS:
                oldest = self._recent.popleft()
                if count := self._counts.pop(oldest) - 1:
                    self._counts[oldest] = count

    def is_due_a_copy(self, hashes: bytes, depths: list[float], block_size: int) -> bool:
        """Whether the deepest of the workers' matches is common, and on too few of them."""
        depth = max(depths)
        count = self._counts.get(_last_shared(hashes, int(depth)), 0)
        if count < CONVERSATIONS_PER_COPY:
            return False
        holders = depths.count(depth)
        own_tokens = (len(hashes) // HASH_BYTES - depth) * block_size
        paid_copies = count * (PAID_TOKENS + PAID_SHARE * own_tokens) / (depth * block_size)
        earned = min(count / CONVERSATIONS_PER_COPY, paid_copies)
        share = (count - 1) / (len(self._recent) - len(self._counts))
        # What most workers have needs little more proof, so a new worker soon gets it too.
        is_earned = earned >= min(holders, len(depths) - holders)
        return is_earned and holders < MAX_SHARE_RATIO * share * len(depths)


def _last_shared(hashes: bytes, depth: int) -> bytes:
    """Empty unless the prompt shares some blocks, and goes on with one of its own."""
    end = depth * HASH_BYTES
    return hashes[end - HASH_BYTES : end] if 0 < end < len(hashes) else b""
