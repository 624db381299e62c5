"""The native code against the Python code. test_builds.py runs these under sanitizers too."""

import _testcapi
import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvroute_common import _hashing, hashing
from kvroute_common.hashing import pack_hashes
from kvroute_router.index.native import NativeIndex
from kvroute_router.index.python import PythonIndex


class Pair:
    """Both indexes in step. They sweep at different speeds, so their holder numbers differ."""

    def __init__(self, seed):
        self.native, self.oracle = NativeIndex(seed), PythonIndex()
        self.holders = []

    def open(self):
        self.holders.append((self.native.open(), self.oracle.open()))

    def close(self, which):
        ours, theirs = self.holders.pop(which % len(self.holders))
        self.native.close(ours)
        self.oracle.close(theirs)

    def change(self, method, which, blocks):
        ours, theirs = self.holders[which % len(self.holders)]
        getattr(self.native, method)(ours, pack_hashes(blocks))
        getattr(self.oracle, method)(theirs, pack_hashes(blocks))
        assert self.native.digest(ours) == self.oracle.digest(theirs)

    def sweep(self):
        if not any([self.native.sweep(), self.oracle.sweep()]):
            assert len(self.native) == len(self.oracle)

    def match(self, blocks):
        found, expected = (x.match(pack_hashes(blocks)) for x in (self.native, self.oracle))
        for ours, theirs in self.holders:
            assert found[ours] == expected[theirs]
        assert found.sum() == expected.sum()

    def finish(self):
        while self.holders:
            self.close(0)
        while self.native.sweep():
            pass
        assert len(self.native) == 0


BLOCKS = st.lists(st.sampled_from([0, 1, 2, 3, 4, 2**32, 2**63, 2**64 - 1]), max_size=8)
ACTIONS = st.sampled_from(["open", "close", "sweep", "store", "store", "store", "remove"])


@settings(max_examples=150)
@given(st.lists(st.tuples(ACTIONS, st.integers(0, 7), BLOCKS), min_size=10, max_size=40))
def test_any_short_history_agrees(steps):
    pair = Pair(seed=0)
    for action, which, blocks in steps:
        if action == "open" or not pair.holders:
            pair.open()
        elif action == "close":
            pair.close(which)
        elif action == "sweep":
            pair.sweep()
        else:
            pair.change(action, which, blocks)
        pair.match(blocks)
    pair.finish()


@pytest.mark.parametrize("seed", range(3))
def test_branching_conversations_agree_while_the_table_grows_and_shrinks(seed):
    rng = random.Random(seed)
    pair, prompts = Pair(seed), [[]]
    for step in range(2400):
        parent = rng.choice(prompts)
        prompt = parent[: rng.randint(0, len(parent))]
        which, draw = rng.randrange(1000), rng.random()
        if not pair.holders or draw < 0.05:
            pair.open()
        elif draw < (0.07 if step < 1600 else 0.15):
            pair.close(which)
        elif draw < 0.2:
            pair.sweep()
        elif draw < 0.45:
            pair.change("remove", which, rng.choice([parent, prompt[::-1], prompt[::3]]))
        else:
            prompt += [rng.getrandbits(64) for _ in range(rng.choice([0, 1, 30, 400]))]
            prompts.append(prompt)
            pair.change("store", which, prompt)
        pair.match(parent)
    pair.finish()


def test_groups_of_holders_are_freed_with_their_blocks_and_with_the_index():
    rng = random.Random(1)
    prompts = [pack_hashes(rng.sample(range(2000), 500)) for _ in range(30)]

    def fill(index):
        for prompt in prompts:
            index.store(index.open(), prompt)

    def allocated_bytes():
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        index, emptied_bytes = NativeIndex(1), []
        for _ in range(3):
            rng.shuffle(prompts)
            fill(index)
            for holder in range(0, 30, 2):
                index.remove(holder, prompts[holder])
            for holder in range(30):
                index.close(holder)
            while index.sweep():
                pass
            emptied_bytes.append(allocated_bytes())
        assert emptied_bytes[-1] - emptied_bytes[0] < 1000
        fill(index)
        del index
        assert allocated_bytes() < 2000
    finally:
        tracemalloc.stop()


def fails_for_memory(allocation, call, *arguments):
    """Runs `call` with that allocation, counted from 0, failing."""
    _testcapi.set_nomemory(allocation, allocation + 1)
    try:
        call(*arguments)
    except MemoryError:
        return True
    finally:
        _testcapi.remove_mem_hooks()
    return False


def test_an_index_that_cannot_be_allocated_is_a_memory_error():
    for allocation in (5, 1000, 2000):
        assert fails_for_memory(allocation, NativeIndex, 1)


def test_running_out_of_memory_at_any_point_leaves_digests_true():
    rng, failures = random.Random(1), set()
    index, blocks = NativeIndex(1), [rng.getrandbits(64) for _ in range(40)]
    holders = []
    for _ in range(1500):
        allocation, action = rng.randrange(6), rng.choice(["store", "store", "remove", "sweep"])
        if len(holders) < 40:
            holders.append(index.open())
        holder = rng.choice(holders)
        arguments = (holder, pack_hashes(rng.sample(blocks, 20)))
        if action == "sweep":
            holders.remove(holder)
            index.close(holder)
            arguments = ()
        if fails_for_memory(allocation, getattr(index, action), *arguments):
            failures.add(action)
        holding = [index.match(pack_hashes([block])) for block in blocks]
        for holder in holders[:3]:
            held = [block for block, depths in zip(blocks, holding, strict=True) if depths[holder]]
            oracle = PythonIndex()
            oracle.store(oracle.open(), pack_hashes(held))
            assert index.digest(holder) == oracle.digest(0)
    assert failures == {"store", "remove", "sweep"}
    for holder in holders:
        index.close(holder)
    while index.sweep():
        pass
    assert len(index) == 0


def test_a_store_that_cannot_grow_the_table_can_be_repeated():
    index, blocks = NativeIndex(1), pack_hashes(range(50_000))
    holder = index.open()
    assert fails_for_memory(100, index.store, holder, blocks)
    assert 0 < index.digest(holder)[0] == len(index) == index.match(blocks)[holder] < 50_000
    index.store(holder, blocks)
    assert index.match(blocks)[holder] == len(index) == 50_000


@given(st.randoms(), st.integers(0, 5000), st.integers(1, 300), st.integers(0, 2**64 - 1))
def test_chains_agree(rng, length, block_size, parent):
    tokens = random.Random(rng.random()).randbytes(length)
    expected = hashing.python_chain(tokens, block_size, parent)
    assert _hashing.chain(tokens, block_size, parent) == expected
    assert _hashing.chain(memoryview(b"x" + tokens)[1:], block_size, parent=parent) == expected


@pytest.mark.parametrize("chain", [_hashing.chain, hashing.python_chain])
def test_odd_block_sizes(chain):
    assert chain(bytes(64), 2**62, 0) == b""
    for block_size in (0, -1):
        with pytest.raises(ValueError, match="not positive"):
            chain(bytes(64), block_size, 0)


TOKENS = st.integers(0, 2**32 - 1)
NOT_TOKENS = st.sampled_from([-1, 2**32, 2**64, -(2**70), 1.0, "1", None, True, [1]])


@given(st.lists(TOKENS) | st.lists(TOKENS | NOT_TOKENS), st.sampled_from([list, tuple, iter]))
def test_packing_agrees_on_tokens_and_on_errors(tokens, container):
    def outcome(pack):
        try:
            return pack(container(tokens))
        except (TypeError, OverflowError) as error:
            return type(error)

    assert hashing.IMPLEMENTATION == "native"
    assert outcome(hashing.pack_tokens) == outcome(hashing.python_pack_tokens)
