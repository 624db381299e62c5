from hypothesis import given
from hypothesis import strategies as st

from kvroute_common.hashing import pack_hashes
from kvroute_router.base.metrics import Outcome
from kvroute_router.base.shapes import Matching, Shapes
from kvroute_router.routing.state import bindings, replicas
from kvroute_router.routing.state.pending_blocks import PendingBlocks
from support.pool import Pool, tokens

PROMPT = tokens(4096)


class Pair:
    def __init__(self):
        self.a, self.b = (
            Pool(4, seed=n, core={"router_id": name}) for n, name in ((1, "a"), (2, "b"))
        )
        self.of_a, self.of_b = self.a.core.replicas, self.b.core.replicas
        self.exchange(1)

    def exchange(self, seconds=0.02, is_lost=False):
        for _ in range(round(seconds / 0.02)):
            self.a.advance(0.02)
            self.b.advance(0.02)
            for sender, receiver in ((self.of_a, self.of_b), (self.of_b, self.of_a)):
                if (payload := sender.share(self.a.now)) and not is_lost:
                    receiver.on_message(payload, self.a.now)


def test_load_and_promises_reach_the_other_router():
    pair = Pair()
    home = pair.a.submit(PROMPT).lease.worker.id
    pair.exchange()
    assert pair.b.described(home)["queued_prefill_tokens"] == 4096
    assert pair.b.submit(PROMPT + tokens(50, 1)).lease.worker.id == home
    pair.exchange()
    assert pair.a.described(home)["active_requests"] == 2


def burst(pair, seed):
    """Both routers place two prompts before either hears of the other's. Returns the workers."""
    running = [
        pool.submit(tokens(4096, 4 * seed + number))
        for number, pool in enumerate((pair.a, pair.a, pair.b, pair.b))
    ]
    pair.of_b.on_message(pair.of_a.share(pair.a.now), pair.a.now)
    pair.of_a.on_message(pair.of_b.share(pair.b.now), pair.b.now)
    for routed in running:
        routed.end(Outcome.OK, pair.a.now)
    pair.exchange(0.5)
    return {routed.lease.worker.id for routed in running}


def test_after_one_burst_routers_keep_out_of_each_others_way():
    pair = Pair()
    burst(pair, 0)
    assert [len(burst(pair, seed)) for seed in range(1, 9)] == [4] * 8


def test_once_bursts_are_over_a_router_uses_every_worker_again():
    pair = Pair()
    burst(pair, 0)
    pair.exchange(90)
    assert len({pair.a.run(tokens(64, seed)) for seed in range(100, 140)}) == 4


def test_a_burst_of_news_goes_at_once_and_a_flood_is_paced():
    pair, sent = Pair(), 0
    for seed in range(100):
        pair.a.submit(tokens(8, seed))
        sent += pair.of_a.share(pair.a.now) is not None
    assert replicas.BURST_SHARES // 2 < sent <= replicas.BURST_SHARES + 1


def test_a_lost_share_heals():
    pair = Pair()
    routed = pair.a.submit(PROMPT)
    pair.exchange()
    routed.end(Outcome.FAILED, pair.a.now)
    pair.exchange(is_lost=True)
    assert pair.b.described(routed.lease.worker.id)["active_requests"] == 1
    pair.exchange(1.1)
    assert pair.b.described(routed.lease.worker.id)["active_requests"] == 0
    assert not pair.b.core.in_flight.pending


def test_a_live_routers_load_never_expires_and_a_dead_ones_does():
    pair = Pair()
    home = pair.a.submit(PROMPT).lease.worker.id
    pair.exchange(60)
    assert pair.b.described(home)["active_requests"] == 1
    pair.exchange(5, is_lost=True)
    assert pair.b.described(home)["active_requests"] == 0
    assert pair.a.described(home)["active_requests"] == 1


def test_sessions_hold_across_routers_even_if_first_news_is_lost():
    pair = Pair()
    homes = {name: pair.a.run(tokens(8), session_id=name) for name in map(str, range(600))}
    pair.exchange(is_lost=True)
    pair.exchange(3.1)
    assert {name: pair.b.run(tokens(8), session_id=name) for name in homes} == homes


def test_bindings_are_bounded(monkeypatch):
    monkeypatch.setattr(bindings, "MAX_BINDINGS", 10)
    table = bindings.Bindings(60)
    for number in range(25):
        table.bind(str(number), "w", 0, 0)
    assert (len(table), table.lookup("14", 1), table.lookup("15", 1)) == (10, None, ("w", 0))


@given(st.integers(0, 50), st.integers(1, 300), st.integers(1, 300), st.integers(0, 40))
def test_a_sampled_promise_never_overstates_a_match(first, length, shared, tail):
    shared = min(shared, length)
    promise = PendingBlocks(None, first, first + length, pack_hashes(range(first, first + length)))
    prompt = memoryview(pack_hashes([*range(first + shared), *[10**9] * tail])).cast("Q")
    assert promise.depth_shared_with(prompt) == first + shared
    small = promise.sampled(32)
    assert len(small.hashes) <= 33 * 8
    assert 0 <= first + shared - small.depth_shared_with(prompt) < small.stride


def test_a_chained_conversation_finds_its_worker_through_the_other_router():
    pair, chained = Pair(), Matching(Shapes(), frozenset(), "router", "chain")
    homes = []
    for seed in range(12):
        routed = pair.a.submit(tokens(512, seed), matching=chained)
        routed.end(Outcome.OK, pair.a.now)
        homes.append(routed.lease.worker.id)
    pair.exchange(5)
    later = [pair.b.request(tokens(512, seed) + tokens(40, 99)) for seed in range(12)]
    plans = [pair.b.core.preview(request, pair.b.now).main for request in later]
    assert [(plan.target.worker.id, plan.reusable_tokens) for plan in plans] == [
        (home, 512) for home in homes
    ]
