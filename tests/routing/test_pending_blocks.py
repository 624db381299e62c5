import random

from kvroute_common.hashing import chain, pack_tokens
from kvroute_router.routing.state.pending_blocks import PendingBlocks, PendingIndex


def deepest(matches):
    depths = {}
    for target, depth in matches:
        depths[target] = max(depth, depths.get(target, 0))
    return depths


def test_a_lookup_finds_the_deepest_match_without_visiting_every_sibling():
    rng, index, held = random.Random(1), PendingIndex(), []

    def prompt():
        return chain(pack_tokens([7, 7, *rng.choices((0, 1), k=rng.randrange(1, 14))]), 1, 0)

    for _ in range(1500):
        hashes, first = prompt(), rng.randrange(2)
        held.append(PendingBlocks(rng.choice("ab"), first, len(hashes) // 8, hashes[first * 8 :]))
        index.add(held[-1])
        if rng.random() < 0.3:
            index.remove(held.pop(rng.randrange(len(held))))
    for hashes in (prompt() for _ in range(50)):
        found, view = list(index.matching(hashes)), memoryview(hashes).cast("Q")
        assert deepest(found) == deepest((p.target, p.depth_shared_with(view)) for p in held)
        assert len(found) <= 8
    for blocks in held:
        index.remove(blocks)
    assert not index
