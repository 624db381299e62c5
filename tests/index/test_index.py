"""The contract, for both implementations."""

import numpy as np
import pytest

from kvroute_common.hashing import pack_hashes
from kvroute_router.index.native import NativeIndex
from kvroute_router.index.python import PythonIndex


@pytest.fixture(params=["python", "native"])
def index(request):
    return PythonIndex() if request.param == "python" else NativeIndex(seed=1)


def holding(index, *blocks):
    holder = index.open()
    index.store(holder, pack_hashes(blocks))
    return holder


def depths(index, *blocks):
    return index.match(pack_hashes(blocks)).tolist()


def sweep_all(index):
    while index.sweep():
        pass


def test_a_match_stops_at_each_holders_first_hole(index):
    for blocks in [(1, 2, 3, 4), (1, 2, 4), (2, 3, 4), (1,), ()]:
        holding(index, *blocks)
    assert depths(index, 1, 2, 3, 4, 5) == [4, 2, 0, 1, 0]
    assert depths(index, 9, 1) == [0] * 5
    assert depths(index) == [0] * 5


def test_an_index_without_holders_matches_nothing(index):
    assert depths(index, 1) == []


def test_repeats_and_unknown_blocks_leave_the_digest_alone(index):
    holding(index, 8)
    holder = holding(index, 0, 1, 1, 2**64 - 1, 4)
    index.store(holder, pack_hashes([1]))
    index.remove(holder, pack_hashes([4, 4, 8, 16]))
    assert index.digest(holder) == (3, 2**64 - 2)
    assert len(index) == 4


def test_a_closed_holder_is_hidden_at_once_and_reused_only_once_swept(index):
    closed, kept = holding(index, 1, 2, 3), holding(index, 1)
    index.close(closed)
    assert depths(index, 1, 2, 3) == [0, 1]
    assert index.open() not in (closed, kept)
    sweep_all(index)
    assert len(index) == 1
    assert index.open() == closed
    assert index.digest(closed) == (0, 0)
    assert depths(index, 1, 2, 3) == [0, 1, 0]


def test_a_large_holder_is_swept_in_slices(index):
    index.close(holding(index, *range(200_000)))
    assert index.sweep()
    assert 100_000 < len(index) < 200_000
    sweep_all(index)
    assert len(index) == 0


def test_each_match_is_the_callers_own_array(index):
    holding(index, 1)
    first = index.match(pack_hashes([1]))
    assert first.dtype == np.int32
    first += 5
    assert depths(index, 1) == [1]


def test_tens_of_thousands_of_holders_fit(index):
    holders = [index.open() for _ in range(20_000)]
    assert holders == list(range(20_000))
    for holder in holders[::50]:
        index.store(holder, pack_hashes([1, 2 + holder]))
    expected = [int(holder % 50 == 0) for holder in holders]
    expected[19_950] = 2
    assert depths(index, 1, 19_952) == expected


@pytest.mark.parametrize("holder", [0, 2, -1, 2**32 + 1, 2**70])
def test_a_holder_that_is_not_open_is_refused(index, holder):
    index.close(index.open())
    index.open()
    for call in (index.close, index.digest):
        with pytest.raises(ValueError, match=f"holder {holder} is not open"):
            call(holder)
    for change in (index.store, index.remove):
        with pytest.raises(ValueError, match=f"holder {holder} is not open"):
            change(holder, b"")


def test_a_partial_hash_is_refused(index):
    holder = index.open()
    for change in (index.store, index.remove):
        with pytest.raises(ValueError, match="8-byte"):
            change(holder, bytes(12))
    with pytest.raises(ValueError, match="8-byte"):
        index.match(bytes(12))
    assert len(index) == 0


def test_hashes_may_be_an_unaligned_view(index):
    view = memoryview(b"x" + pack_hashes([5, 6]))[1:]
    index.store(index.open(), view)
    assert index.match(view).tolist() == depths(index, 5, 6) == [2]
