"""Placement by cache room, and who waits for it."""

from collections import Counter
from itertools import count

import pytest

from kvroute_common import wire
from kvroute_common.hashing import pack_hashes
from kvroute_router.base.metrics import Outcome
from kvroute_router.requests.sessions import session_of
from kvroute_router.routing.state.cache_use import CACHES_PER_TICK
from kvroute_router.routing.status import pool_status
from kvroute_router.workers import loads
from support.pool import Pool, tokens

CACHE_BLOCKS = 4096
LARGE, SMALL = 48_000, 2_500
_seeds = count(1000)


class Crowded(Pool):
    """Two workers on which conversations of 8,000 tokens take turns, four a second.

    They are put on the workers directly, so that they go on whoever else is made to wait.
    """

    def __init__(self, conversations=24, seconds=30, **settings):
        super().__init__(2, **settings)
        self.prompts = [
            pack_hashes(self["w0"].hashes(tokens(8000, n))) for n in range(conversations)
        ]
        self.turns = count()
        for number, sidecar in enumerate(self.sidecars.values()):
            sidecar.store(tokens(16 * CACHE_BLOCKS, 900 + number))
        self.chatter(seconds)

    def chatter(self, seconds):
        for _ in range(round(4 * seconds)):
            turn = next(self.turns)
            target = self.fleet.target(f"w{turn % 2}", 0)
            hashes = self.prompts[turn % len(self.prompts)]
            self.core.cache_use.begin(turn, target, hashes, self.now, True, True)
            self.core.cache_use.end(turn, self.now)
            self.advance(0.25)

    def cold(self, length=LARGE, **fields):
        return self.submit(tokens(length, next(_seeds)), **fields)

    def serve_all(self):
        """The conversations stop, and each request ends as soon as it is let in."""
        while self.core.queue:
            self.advance(0.25)
            for routed in self.released:
                routed.end(Outcome.CLIENT_ERROR, self.now)
        return self.released

    @property
    def status(self):
        return pool_status(self.core, self.now)


def converse(pool, prompt):
    routed = pool.submit(prompt)
    pool[routed.lease.worker.id].store(prompt)
    routed.end(Outcome.OK, pool.now)
    return routed.lease.worker.id


@pytest.mark.parametrize("shared", [16, 512, 12_000])
@pytest.mark.parametrize("pause", [0, 2])
def test_conversations_with_one_system_prompt_spread_and_then_stay(shared, pause):
    pool = Pool(4)
    prompts = [tokens(shared) + tokens(3000, seed) for seed in range(1, 17)]
    homes = []
    for prompt in prompts:
        homes.append(converse(pool, prompt))
        pool.advance(pause)
    counts = Counter(homes)
    assert len(counts) == 4
    assert max(counts.values()) <= 7
    assert [converse(pool, prompt + tokens(100, 99)) for prompt in prompts] == homes


def test_a_worker_that_joins_fills_although_it_lacks_the_system_prompt():
    pool = Pool(3)
    for seed in range(1, 25):
        converse(pool, tokens(12_000) + tokens(4000, seed))
    pool.add("new")
    pool.advance(2.5)
    assert converse(pool, tokens(12_000) + tokens(4000, 50)) == "new"


def test_questions_about_many_documents_stay_with_each_document():
    pool = Pool(4)
    documents = [tokens(4000, seed) for seed in range(24)]
    homes = [converse(pool, document) for document in documents]
    for question in range(100, 106):
        assert [converse(pool, each + tokens(200, question)) for each in documents] == homes


def test_a_cache_that_was_cleared_counts_as_empty_again():
    pool = Crowded()
    assert min(pool.candidates([1], "fullness").values()) > 0.6
    pool["w1"].change(removed=list(pool["w1"].blocks[0]))
    pool.advance(2.5)
    assert pool.candidates([1], "fullness")["w1"] == 0
    assert pool.cold().lease.worker.id == "w1"


def test_a_cold_request_waits_until_the_conversations_pause_and_a_warm_one_does_not():
    pool = Crowded()
    cold = pool.cold()
    assert pool.submit(tokens(LARGE, 900) + [1] * 3000).lease.worker.id == "w0"
    pool.chatter(2)
    assert (cold.lease, pool.status.waiting_for_room) == (None, 1)
    assert pool.serve_all() == [cold]
    assert cold.lease is not None
    assert pool.metric("room_wait_seconds_count") == 1


@pytest.mark.parametrize(
    "traffic",
    [{"conversations": 8}, {"conversations": 120}, {"admission": False}, {"queue_requests": 0}],
    ids=["all fit", "none returns", "no admission", "no queue"],
)
def test_nobody_waits_for_nothing(traffic):
    assert Crowded(**traffic).cold().lease is not None


def test_a_small_request_passes_large_ones_and_an_equal_one_does_not():
    pool = Crowded()
    first = pool.cold()
    assert pool.cold(SMALL).lease is not None
    second = pool.cold(LARGE - 1000)
    assert (first.lease, second.lease) == (None, None)


@pytest.mark.parametrize("left_out", [set(), {"w0"}], ids=["any worker", "one worker"])
def test_what_is_small_does_not_depend_on_how_many_workers_could_serve_it(left_out):
    pool = Crowded()

    def is_priced(length):
        request = pool.request(tokens(length, next(_seeds)), failed_workers=left_out)
        return pool.core.preview(request, pool.now).main.eligible is not None

    assert (is_priced(2000), is_priced(2100)) == (False, True)


def test_the_first_in_line_goes_in_the_end_although_the_caches_stay_busy():
    pool = Crowded()
    cold = pool.cold()
    while cold.entry:
        pool.chatter(1)
    assert cold.lease is not None


def test_the_line_keeps_to_priority_and_then_to_tenants_shares():
    pool = Crowded()
    for _ in range(4):
        pool.cold(tenant="heavy")
    pool.chatter(1)
    for _ in range(2):
        pool.cold(tenant="light")
    pool.cold(tenant="urgent", priority=1)
    order = [routed.request.tenant for routed in pool.serve_all()]
    assert order == ["urgent", "heavy", "light", "heavy", "light", "heavy", "heavy"]


def test_far_past_capacity_a_request_is_refused_at_once_and_keeps_its_place():
    pool = Crowded(queue_seconds=1)
    oldest, prompt = pool.cold(), tokens(LARGE, 77)
    pool.chatter(3.5)
    refusal = pool.submit(prompt).refusal
    assert (refusal.status, refusal.code, refusal.retry_after_seconds) == (503, "cache_full", 30)
    assert {cause for cause, n in pool.core.metrics.error_totals.items() if n} == {"full_worker"}
    assert pool.cold(tenant="other").entry is not None
    pool.chatter(1)
    assert oldest.refusal == refusal
    later, again = pool.cold(), pool.submit(prompt)
    assert again.entry.turn < later.entry.turn


def test_a_replica_knows_the_caches_from_the_other_routers_traffic():
    pool, replica = Crowded(seconds=0), Crowded(seconds=0, core={"router_id": "other"})
    for _ in range(120):
        pool.chatter(0.25)
        replica.advance(0.25)
        for sender, hearer in ((pool, replica), (replica, pool)):
            sender.core.in_flight.has_news = True
            hearer.core.on_replica_message(sender.core.replicas.share(sender.now), hearer.now)
    assert replica.status.working_set == pytest.approx(pool.status.working_set, rel=0.05)
    assert replica.cold().entry.for_room


def test_the_status_gives_the_working_set_and_what_to_add():
    fits, outgrown = Crowded(8).status, Crowded(24).status
    assert fits.working_set == pytest.approx(8 * 500 / (2 * CACHE_BLOCKS), rel=0.15)
    assert outgrown.working_set == pytest.approx(24 * 500 / (2 * CACHE_BLOCKS), rel=0.15)
    assert (fits.cache_room.ok, outgrown.cache_room.reason) == (True, "Outgrown")
    assert "from 2 to 4 workers" in outgrown.cache_room.message
    assert Crowded(120).status.working_set < 0.01
    unknown = pool_status(Pool(0).core, 0)
    assert (unknown.working_set, unknown.cache_room) == (None, None)


def test_a_full_cache_beside_empty_ones_is_reported_with_its_share_of_the_traffic():
    pool = Pool(3)
    for seed in range(25):
        prompt = tokens(16_000, seed)
        routed = pool.submit(prompt, session_id="everyone")
        pool[routed.lease.worker.id].store(prompt)
        routed.end(Outcome.OK, pool.now)
        pool.advance(1.2)
    status = pool_status(pool.core, pool.now)
    assert sorted(each.traffic_share for each in status.workers) == [0, 0, pytest.approx(1)]
    assert status.cache_room.reason == "Unbalanced"
    assert f"{routed.lease.worker.id} is full and it gets 100%" in status.cache_room.message


@pytest.mark.parametrize(
    ("session", "subagent"),
    [
        ("x-claude-code-session-id", "x-claude-code-agent-id"),
        ("session-id", "thread-id"),
        ("x-session-affinity", None),
        ("x-session-id", None),
    ],
)
def test_an_agents_own_headers_name_its_session_and_each_subagent_has_another(session, subagent):
    names = [session_of({session: "1"}, ""), session_of({session: "2"}, "")]
    names.append(session_of({session: "1"}, "tenant"))
    if subagent:
        assert session_of({subagent: "a"}, "") is None
        names += [session_of({session: "1", subagent: each}, "") for each in "ab"]
    assert None not in names
    assert len(set(names)) == len(names)


def test_a_large_pool_is_surveyed_a_slice_at_a_time():
    pool = Pool(CACHES_PER_TICK + 3)
    for sidecar in pool.sidecars.values():
        sidecar.store(tokens(16 * CACHE_BLOCKS // 8))
    last = pool.fleet.target(f"w{CACHES_PER_TICK + 2}", 0)
    fills = pool.fleet.loads.values[loads.REPORTED_FILL]

    pool.advance(0.1)
    assert Counter(fills[fills > 0]) == {1 / 8: CACHES_PER_TICK}
    # One leaves before its turn, and the column that it gives up is not written again.
    pool.fleet.apply(wire.Goodbye(last.worker.id), pool.now)
    fills[last.slot] = -1
    pool.advance(0.3)
    assert Counter(fills[fills != 0]) == {1 / 8: CACHES_PER_TICK + 2, -1: 1}
