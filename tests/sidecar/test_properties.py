"""For any events and any flush timing, a router's index equals the engine's cache."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from kvroute_common import wire
from kvroute_sidecar.batcher import ENVELOPE_BYTES
from support.engine_model import RankModel
from support.wired import WINDOW_SECONDS, Wired

# Few words, so that prompts share prefixes and branch anywhere.
WORDS = st.sampled_from([[1], [2, 3, 4], [5] * 8, [6] * 13])
PROMPTS = st.lists(WORDS, min_size=1, max_size=6).map(lambda words: [t for w in words for t in w])
ACTIONS = st.one_of(
    st.tuples(st.just("run"), PROMPTS, st.sampled_from([None, "salt"]), st.booleans()),
    st.tuples(st.just("run"), PROMPTS),
    st.tuples(st.just("evict"), st.integers(1, 40)),
    st.tuples(st.just("clear")),
)
PAUSES = st.sampled_from([0, 0, 0.001, WINDOW_SECONDS / 2, WINDOW_SECONDS, 1.0])
ENGINES = st.builds(
    lambda seed, page_size: RankModel(random.Random(seed), page_size, capacity=96 // page_size),
    st.integers(0, 100),
    st.sampled_from([1, 4]),
)


@settings(max_examples=120)
@given(ENGINES, st.lists(st.tuples(ACTIONS, PAUSES), max_size=25), st.sampled_from([1, 5, 9999]))
def test_deltas_alone_keep_the_index_equal_to_the_cache(engine, steps, blocks_per_message):
    wired = Wired()
    wired.core.max_payload = ENVELOPE_BYTES + 8 * blocks_per_message
    wired.advance(0.2)
    pages_before = wired.core.counts["snapshot_pages"]
    for (name, *arguments), pause in steps:
        wired.feed(getattr(engine, name)(*arguments), wait=pause)
        if pause >= WINDOW_SECONDS:
            wired.assert_exact(engine)
    wired.advance(1)
    wired.assert_exact(engine)
    assert wired.core.counts["snapshot_pages"] == pages_before
    deltas = wired.of_type(wire.Delta)
    assert [delta.seq for delta in deltas] == list(range(1, len(deltas) + 1))
    assert all(len(d.stored + d.removed) <= 8 * blocks_per_message for d in deltas)


FATES = st.sampled_from(["sent", "sent", "event lost", "delta lost", "new sidecar", "new router"])


@settings(max_examples=80)
@given(ENGINES, st.lists(st.tuples(ACTIONS, PAUSES, FATES), max_size=20))
def test_losses_and_restarts_heal_within_the_promised_time(engine, steps):
    wired = Wired(engine)
    for (name, *arguments), pause, fate in steps:
        if fate == "new sidecar":
            wired.new_sidecar(wired.core.checkpoint())
        elif fate == "new router":
            wired.new_router()
        message = getattr(engine, name)(*arguments)
        wired.muted = fate == "delta lost"
        wired.feed(None if fate == "event lost" else message, wait=pause)
    wired.muted = False
    wired.advance(5)
    wired.assert_exact()
