import random
from collections import Counter
from pathlib import Path

import pytest

from kvroute_common.hashing import pack_tokens
from kvroute_router.base.prompt import ChainedPrompt
from kvroute_router.config import RouterConfig
from kvroute_router.models.settings import Share
from kvroute_router.models_file import read_catalog
from kvroute_router.routing.backends import BackendChooser, Offer
from kvroute_router.routing.request import RouteRequest
from support.pool import Pool, tokens

SYSTEM = tokens(2000, "system")


def chooser(pools, weights):
    backends = BackendChooser(random.Random(0))

    def choose(prompt, **fields):
        offers = [
            Offer(p.core, p.request(prompt, **fields), w)
            for p, w in zip(pools, weights, strict=True)
        ]
        return backends.choose(offers, pools[0].now)

    return choose


@pytest.mark.parametrize("own_tokens", [3, 300])
def test_a_prefix_that_only_one_backend_holds_does_not_keep_traffic_from_the_other(own_tokens):
    pools = [Pool(1), Pool(1)]
    pools[0]["w0"].store(SYSTEM)
    choose = chooser(pools, (90, 10))
    chosen = Counter(choose(SYSTEM + tokens(own_tokens, seed)) for seed in range(400))
    assert 25 <= chosen[1] <= 55


def test_turns_too_short_to_fill_a_block_and_repeats_stay_too():
    pools = [Pool(1), Pool(1)]
    prompt = SYSTEM + tokens(64, 1)
    pools[1]["w0"].store(prompt)
    choose = chooser(pools, (99, 1))
    assert [choose(prompt + tokens(length, 2)) for length in (2, 2, 5, 9)] == [1] * 4


def test_a_session_stays_where_nothing_is_cached():
    pools = [Pool(1), Pool(1)]
    pools[1].run(tokens(8), session_id="s")
    assert chooser(pools, (99, 1))(tokens(8, 1), session_id="s") == 1


@pytest.mark.parametrize("weights", [(99, 1), (None, None)])
def test_a_backend_with_no_ready_worker_gives_way(weights):
    choose = chooser([Pool(0), Pool(1)], weights)
    assert {choose(tokens(64, seed)) for seed in range(20)} == {1}


def test_without_weights_the_faster_pool_is_chosen_until_it_is_busier():
    slow, fast = pools = [Pool(1), Pool(1)]
    slow.core.latency.seconds_per_token = 3 * fast.core.latency.seconds_per_token
    choose = chooser(pools, (None, None))
    assert choose(tokens(1000)) == 1
    fast.submit(tokens(40_000, 1))
    assert choose(tokens(1000)) == 0


FILE = """\
pools:
- pool: 1.10
  model: [a, b]
  queue-seconds: 5
  learn_speed: false
  discover-dns: workers.svc:8000
- {pool: no}
routes:
- name: chat
  backends: [{pool: 1.10, weight: 90}, {pool: no, weight: 10}]
"""
CONFIG = RouterConfig(policy="overlap", models=("own",), models_file=Path("models.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_models_file_takes_the_flags_as_keys(encoding, newline):
    catalog = read_catalog(FILE.replace("\n", newline).encode(encoding), CONFIG)
    first, second = catalog.pools["1.10"], catalog.pools["no"]
    assert (first.models, first.discover_dns) == (("a", "b"), ("workers.svc", 8000))
    assert (first.routing.queue_seconds, first.routing.learn_speed) == (5, False)
    assert (second.policy, second.models, second.min_workers) == ("overlap", (), 0)
    assert catalog.routes == {"chat": (Share("1.10", 90), Share("no", 10))}


@pytest.mark.parametrize("key", ["chat-template", "adapters-file"])
def test_a_path_is_relative_to_the_models_file(tmp_path, key):
    (beside := tmp_path / "beside").touch()
    config = RouterConfig(models_file=tmp_path / "models.yaml")
    catalog = read_catalog(f"pools: [{{pool: a, {key}: beside}}]".encode(), config)
    assert getattr(catalog.pools["a"], key.replace("-", "_")) == beside


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("queue-seconds: 5", "queue-seconds: -1", "queue-seconds"),
        ("queue-seconds", "port", "there is no key 'port'"),
        ("[a, b]", "{a: b}", "model"),
        ("- {pool: no}", "- {pool: no}\n- {pool: 1.10}", "listed twice"),
        (", weight: 10", "", "every backend a weight"),
        ("weight: 10", "weight: -1", "weight"),
        ("{pool: no, w", "{pool: other, w", "no pool 'other'"),
    ],
)
def test_a_wrong_entry_is_named_and_costs_only_itself(before, after, cause):
    catalog = read_catalog(FILE.replace(before, after).encode(), CONFIG)
    (problem,) = [*catalog.bad_pools.values(), *catalog.bad_routes.values()]
    assert cause in problem
    assert "no" in catalog.pools


@pytest.mark.parametrize("text", ["", "pools: [", "pool: []", "[]", "[" * 5000])
def test_a_file_that_makes_no_sense_is_refused_whole(text):
    with pytest.raises(ValueError, match=r"\w"):
        read_catalog(text.encode(), CONFIG)


def test_prompts_that_could_not_be_tokenized_are_split_by_weight_too():
    pools, backends, chosen = [Pool(1), Pool(1)], BackendChooser(random.Random(0)), Counter()
    pools[0]["w0"].store(SYSTEM)
    for seed in range(100):
        prompt = ChainedPrompt.of(b"", pack_tokens(SYSTEM + tokens(50, seed)))
        offers = [Offer(p.core, RouteRequest(arrived_at=0, prompts=[prompt]), 50) for p in pools]
        chosen[backends.choose(offers, pools[0].now)] += 1
    assert min(chosen[0], chosen[1]) >= 30
