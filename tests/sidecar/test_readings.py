"""What each adapter makes of its engine's pages."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvroute_common import wire
from kvroute_sidecar.engines import DIALECTS, sglang, vllm
from kvroute_sidecar.events import MalformedError
from support.wired import DATA, Wired


def pages(**bodies):
    return {
        "/" + path.replace("v1_", "v1/"): (
            body if isinstance(body, str) else json.dumps(body)
        ).encode()
        for path, body in bodies.items()
    }


MODELS = {"data": [{"id": "m", "root": "org/model"}, {"id": "sql", "parent": "m"}]}


def test_a_real_vllm_page_under_load():
    page = (DATA / "vllm-set-a/metrics-loaded.txt").read_bytes()
    reading = DIALECTS["vllm"]().read({"/metrics": page})
    [rank] = reading.ranks.values()
    assert (rank.load.running_requests, rank.load.waiting_requests) == (4, 2)
    assert 0 < rank.load.kv_usage < 1
    assert 0 < rank.load.prefix_hit_tokens < rank.load.prefix_query_tokens
    assert (reading.block_size, rank.capacity_tokens) == (32, 47 * 32)
    assert reading.started_at == pytest.approx(1.7981767593e09)
    assert not reading.asleep and not reading.problem


@pytest.mark.parametrize(
    ("before", "after", "check"),
    [
        ('caching="True"', 'caching="False"', lambda r: "--enable-prefix-caching" in r.problem),
        ('state="awake"} 1.0', 'state="awake"} 0.0', lambda r: r.asleep),
        ("\n", "\r\n", lambda r: len(r.ranks) == 2 and r.block_size == 32),
        ('"hybrid"', r'"a\"} 9 engine=\"7\""', lambda r: set(r.ranks) == {0, 1}),
    ],
)
def test_variations_of_a_real_vllm_page(before, after, check):
    page = (DATA / "vllm-set-c/metrics.txt").read_text()
    assert check(DIALECTS["vllm"]().read(pages(metrics=page.replace(before, after))))


def test_models_and_adapters_are_told_apart():
    real = {"/v1/models": (DATA / "vllm-set-a/models.json").read_bytes()}
    assert DIALECTS["vllm"]().describe(real).max_model_len == 1024
    found = DIALECTS["vllm"]().describe(pages(v1_models=MODELS))
    assert (found.models, found.adapters, found.model_source) == (("m",), ("sql",), "org/model")
    for junk in ("<html>", {"data": []}, {"data": [{"id": 3}]}):
        with pytest.raises(MalformedError):
            DIALECTS["vllm"]().describe(pages(v1_models=junk))


SGLANG_METRICS = """\
sglang:num_running_reqs{dp_rank="0",tp_rank="0",priority=""} 3
sglang:num_running_reqs{dp_rank="0",tp_rank="1",priority=""} 3
sglang:num_running_reqs{dp_rank="1",tp_rank="0",priority="5"} 8
sglang:num_running_reqs{dp_rank="1",tp_rank="0",priority=""} 1
sglang:num_queue_reqs{dp_rank="0"} 1
sglang:num_decode_transfer_queue_reqs{dp_rank="0"} 2
sglang:cache_hit_rate{dp_rank="0"} 0.5
"""


def test_sglang_ranks_are_not_summed_over_tensor_ranks_or_priorities():
    ranks = DIALECTS["sglang"]().read(pages(metrics=SGLANG_METRICS)).ranks
    assert [rank.load.running_requests for rank in ranks.values()] == [3, 1]
    assert ranks[0].load.waiting_requests == 3


def test_sglangs_current_loads_win_over_its_gauges():
    loads = {"loads": [{"dp_rank": 0, "num_running_reqs": 0}], "process_start_time": 5.0}
    reading = DIALECTS["sglang"]().read(pages(metrics=SGLANG_METRICS, v1_loads=loads))
    assert (reading.ranks[0].load.running_requests, reading.ranks[0].load.prefix_hit_rate) == (
        0,
        0.5,
    )
    assert reading.started_at == 5.0


@pytest.mark.parametrize(
    ("version", "doubted"), [("0.5.6.post2", True), ("0.5.7", False), ("0.0.0.dev1", False)]
)
def test_sglang_tells_its_page_size_and_an_old_one_is_doubted(version, doubted):
    info = {"version": version, "page_size": 64, "dp_size": 2}
    found = DIALECTS["sglang"]().describe(pages(v1_models=MODELS, get_server_info=info))
    assert (found.block_size, found.dp_size, "0.5.7" in found.problem) == (64, 2, doubted)


def test_tensorrt_llm_is_unknown_until_it_has_run_and_idle_when_nothing_ran():
    adapter = DIALECTS["trtllm"]()
    assert not adapter.read(pages(metrics=[])).ranks
    cache = {"maxNumBlocks": 100, "usedNumBlocks": 25, "tokensPerBlock": 32}
    passes = [{"numActiveRequests": active, "kvCacheStats": cache} for active in (9, 2)]
    busy = adapter.read(pages(metrics=passes)).ranks[0]
    assert (busy.load.running_requests, busy.load.kv_usage, busy.capacity_tokens) == (2, 0.25, 3200)
    idle = adapter.read(pages(metrics=[]))
    assert (idle.ranks[0].load.running_requests, idle.block_size) == (0, 32)


ODD = st.sampled_from(["NaN", "+Inf", "-Inf", "-1", "1e300", "0", "0.5", "7", "300", "x", ""])
NAMES = [v for m in (vllm, sglang) for v in vars(m).values() if isinstance(v, str) and ":" in v[:7]]
LINES = st.builds(
    '{0}{{engine="{1}",dp_rank="{1}",block_size="{2}",num_gpu_blocks="{3}"}} {4}\n'.format,
    st.sampled_from([*NAMES, "process_start_time_seconds"]),
    st.just("0") | ODD,
    *[ODD] * 3,
)


@given(st.sampled_from(["vllm", "sglang"]), st.lists(LINES, max_size=12))
def test_odd_figures_never_make_a_message_that_routers_refuse(engine, lines):
    wired = Wired(engine=engine)
    wired.core.on_reading(DIALECTS[engine]().read(pages(metrics="".join(lines))), wired.now)
    wired.advance(1)
    for message in wired.sent:
        assert wire.decode_worker_message(wire.encode(message)) == message


def sglang_load(wired, timestamp, prompt_tokens=0):
    loads = {"loads": [{"dp_rank": 0, "num_running_reqs": 1, "timestamp": timestamp}]}
    metrics = f"sglang:prompt_tokens_total {prompt_tokens}\nsglang:page_size 16\n"
    reading = DIALECTS["sglang"]().read(pages(metrics=metrics, v1_loads=loads))
    wired.core.on_reading(reading, wired.now)
    wired.advance(1)
    return wired.heartbeat.state


def test_an_sglang_whose_scheduler_stands_still_is_unhealthy_until_it_moves():
    wired = Wired(engine="sglang")
    assert [sglang_load(wired, 5.0) for _ in range(12)] == ["ready"] * 10 + ["unhealthy"] * 2
    assert "scheduler of rank 0 has stopped" in wired.heartbeat.problem
    assert sglang_load(wired, 6.0) == "ready"
    assert {sglang_load(wired, None) for _ in range(12)} == {"ready"}


@pytest.mark.parametrize(("mode", "is_fine"), [("decode", True), ("prefill", False)])
def test_only_an_sglang_decode_worker_may_have_no_cache(mode, is_fine):
    wired = Wired(engine="sglang", role=mode, replay="tcp://127.0.0.1:5657")
    info = {"disaggregation_mode": mode, "disable_radix_cache": True, "version": "0.5.23"}
    found = DIALECTS["sglang"]().describe(pages(v1_models=MODELS, server_info=info))
    wired.core.on_description(found)
    for second in range(1, 20):
        sglang_load(wired, second, prompt_tokens=1000 * second)
    beat = wired.heartbeat
    assert {not beat.problem, beat.has_events, wired.is_complete} == {is_fine}
    assert beat.engine_version == "0.5.23"


@pytest.mark.parametrize(("page", "version"), [({"version": "0.32.0"}, "0.32.0"), ("junk", "")])
def test_an_engines_version_is_read_if_it_gives_one(page, version):
    assert DIALECTS["vllm"]().describe(pages(v1_models=MODELS, version=page)).version == version
