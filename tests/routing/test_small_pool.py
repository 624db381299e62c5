import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvroute_common.hashing import pack_hashes
from kvroute_router.routing.policies import total
from kvroute_router.routing.small_pool import kv_costs
from kvroute_router.routing.state import popularity
from kvroute_router.workers import loads
from support.pool import Pool, tokens

FIGURE = st.just(0.0) | st.floats(0.25, 8) | st.floats(8, 50_000)
COLUMN = st.lists(FIGURE, min_size=loads.FIGURE_COUNT, max_size=loads.FIGURE_COUNT)


@given(st.lists(COLUMN, min_size=1, max_size=5), st.integers(0, 30), st.integers(0, 50_000))
def test_plain_costs_equal_the_sum_of_the_terms(columns, earlier_uses, unseen_tokens):
    pool, prompt = Pool(len(columns)), tokens(640)
    for _ in range(earlier_uses):
        pool.run(prompt[:320])
    contention = pool.core.unseen
    contention.take_seat("a", ["b"])
    contention.on_others_prefill(unseen_tokens * earlier_uses, pool.now)
    pool.fleet.loads.values[:, : len(columns)] = np.array(columns).T
    choice = pool.core.preview(pool.request(prompt), pool.now).main
    summed = total(choice.policy.terms(choice.candidates), len(columns))
    assert choice.reason == "cost"
    assert kv_costs(choice.policy, choice.candidates) == pytest.approx(summed.tolist())


@given(st.lists(st.integers(1, 6), max_size=40), st.lists(st.integers(0, 6), min_size=1))
def test_a_copy_costs_each_lacking_block_at_its_own_price(earlier_lengths, held):
    counted = popularity.Popularity()
    for length in earlier_lengths:
        counted.record(pack_hashes(range(length)), 0)
    uses = [max(1, sum(length > block for length in earlier_lengths)) for block in range(6)]
    rebate, hot = popularity.REBATE, popularity.HOT_USES
    prices = [min(1 / each, (1 + rebate * hot) / each - rebate) for each in uses]
    found = counted.copy_blocks(pack_hashes(range(6)), np.array(held, float), 0)
    assert found.tolist() == pytest.approx([sum(prices[depth:]) for depth in held])
