"""Session traces and the closed loop, in virtual time and live."""

import json
from statistics import median

import pytest
from click.testing import CliRunner

from kvroute_bench.live import replay
from kvroute_bench.sim import Pool, Scenario, simulate
from kvroute_bench.simulate_command import command
from kvroute_bench.traces import Request, Trace, load_trace
from kvroute_bench.traces.users import Crowd, Sessions
from kvroute_common.errors import UserError
from kvroute_mocker.core import Timing
from kvroute_router.routing.settings import RoutingSettings
from support.mockers import mocker_starter, user

# Every pass takes a tenth of a second, whatever is in it.
FLAT = Timing(pass_ms=100, prefill_token_ms=0, prefill_pair_ms=0, decode_context_token_ms=0)


def written(tmp_path, rows):
    path = tmp_path / "trace.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def sessions_file(tmp_path, sessions=2, turns=4, delay_ms=2000, output_tokens=10):
    """Each turn adds 512 tokens. As in recordings, every session numbers its blocks from 0."""
    rows = [
        {
            "session_id": f"s{session}",
            "delay": delay_ms,
            "input_length": 512 * (turn + 1) + 1,
            "output_length": output_tokens,
            "hash_ids": list(range(turn + 1)),
        }
        for turn in range(turns)
        for session in range(sessions)
    ]
    return written(tmp_path, rows)


def test_a_user_waits_for_each_reply_and_then_for_the_pause(tmp_path):
    trace = load_trace(sessions_file(tmp_path))
    scenario = Scenario(pool=Pool(1), timing=FLAT, crowd=Crowd(1, 270))
    assert simulate(trace, scenario).turns_per_minute == pytest.approx(60 / (1 + 2), abs=0.4)
    slower = scenario._replace(worker_speeds=(0.25,))
    assert simulate(trace, slower).turns_per_minute == pytest.approx(60 / (4 + 2), abs=0.4)
    assert simulate(trace.sped_up(2), scenario).turns_per_minute == pytest.approx(30, abs=0.4)


@pytest.mark.parametrize(
    ("shared_tokens", "hit_tokens"), [(0, 3072), (100, 3072 + 96), (1024, 3072 + 512 + 512)]
)
def test_plays_of_a_session_share_only_the_shared_tokens(tmp_path, shared_tokens, hit_tokens):
    trace = load_trace(sessions_file(tmp_path, delay_ms=0), shared_tokens=shared_tokens)
    summary = simulate(trace, Scenario(pool=Pool(1), block_size=16, crowd=Crowd(1, 30)))
    assert summary.hit_rate == pytest.approx(hit_tokens / 5124, abs=0.005)


def test_a_first_turn_needs_no_delay(tmp_path):
    row = {"input_length": 512, "output_length": 1, "hash_ids": [0]}
    rows = [row | {"session_id": name} | more for more in ({}, {"delay": 5}) for name in "ab"]
    chunks = [each.chunks for each in load_trace(written(tmp_path, rows)).requests]
    assert chunks == [(0,), (1,), (0,), (1,)]


def test_sessions_are_found_by_their_prefixes_and_keep_their_common_prompt():
    chunks = [(0, 1), (0, 2), (0, 1, 3), (0, 2, 4), (0, 1, 3, 5), (0, 1, 3, 6)]
    sessions = Sessions(Trace([Request(i, 512 * len(c), 1, c) for i, c in enumerate(chunks)]))
    assert [[turn.delay_s for turn in turns] for turns in sessions.turns] == [
        [0, 2, 2],
        [0, 2],
        [0],
    ]
    one, two = (each.turn().chunks for each in sessions.users(Crowd(2, 60), seed=0))
    assert one[0] == two[0] == 0
    assert one != two


def test_a_turn_that_never_starts_counts_with_its_wait(tmp_path):
    trace = load_trace(sessions_file(tmp_path, turns=1, output_tokens=500))
    # The cache holds one request, and its answer takes 50 s.
    scenario = Scenario(pool=Pool(1), cache_tokens=1024, timing=FLAT, crowd=Crowd(2, 30))
    summary = simulate(trace, scenario)
    assert summary.turns_per_minute == 0
    assert summary.ttft_max_ms > 25_000


def test_a_refused_turn_is_sent_again_and_timed_from_its_first_try(tmp_path):
    trace = load_trace(sessions_file(tmp_path, turns=1, delay_ms=0, output_tokens=1))
    routing = RoutingSettings(saturation_tokens=1, queue_seconds=0.1, wake_seconds=0)
    scenario = Scenario(pool=Pool(1), timing=Timing(pass_ms=2000), routing=routing)
    summary = simulate(trace, scenario._replace(crowd=Crowd(3, 60)))
    assert summary.failed > 0
    assert summary.ttft_max_ms > 5000


def test_a_host_tier_keeps_what_the_gpus_cannot():
    trace = load_trace("coding", limit=600).scaled_down(16).sped_up(20)
    scenario = Scenario(pool=Pool(2), cache_tokens=16_384, block_size=32, crowd=Crowd(24, 18))
    scenario = scenario._replace(routing=RoutingSettings(queue_requests=0))
    without, host = (simulate(trace, scenario._replace(host_cache_tokens=n)) for n in (0, 2**18))
    assert host.hit_rate > 0.85 > without.hit_rate + 0.1
    assert host.ttft_mean_ms < without.ttft_mean_ms / 2


def test_the_coding_workload_has_the_shape_of_recorded_agents():
    trace = load_trace("coding")
    turns = Sessions(trace).turns
    assert median(r.prompt_tokens for r in trace.requests) == pytest.approx(95_000, rel=0.1)
    assert median(r.output_tokens for r in trace.requests) == pytest.approx(218, rel=0.1)
    assert median(len(each) for each in turns) == pytest.approx(50, rel=0.2)
    assert median(r.delay_s for each in turns for r in each[1:]) == pytest.approx(10, rel=0.2)


def test_users_are_swept_sized_and_drawn(tmp_path):
    base = f"{sessions_file(tmp_path, delay_ms=0)} --policy kv --seconds 3 --json --workers 1"
    chart = tmp_path / "users.svg"

    def runs(flags):
        return json.loads(CliRunner().invoke(command, f"{base} {flags}".split()).stdout)["kv"]

    few, many = runs(f"--users 1,12 --ttft-target-ms 35 --chart {chart}")
    assert (few["users"], few["workers"], many["users"]) == (1, "1", 12)
    assert many["ttft_p90_ms"] <= 35
    assert runs(f"--users 12 --workers {int(many['workers']) - 1}")["ttft_p90_ms"] > 35
    assert "Turns a minute" in chart.read_text()


@pytest.mark.parametrize(
    ("flags", "cause"), [("--seconds 5", "needs --users"), ("--users 2 --rate 5", "no --rate")]
)
def test_flags_of_the_other_kind_of_loop_are_refused(flags, cause):
    with pytest.raises(UserError, match=cause):
        CliRunner().invoke(command, ["none", *flags.split()], catch_exceptions=False)


@pytest.mark.parametrize(
    "reply",
    [
        {"usage": {"completion_tokens": 7}},
        {"response": {"usage": {"output_tokens": 7}}},
        {"response": {"body": {"usage": {"completion_tokens": 7}}}},
    ],
)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_logged_usage_wins_over_max_tokens(tmp_path, reply, is_wrapped):
    body = {"messages": user("Hi"), "max_tokens": 32_000}
    [request] = load_trace(
        written(tmp_path, [({"body": body} if is_wrapped else body) | reply])
    ).requests
    assert request.output_tokens == 7
    assert request.logged.body == body | {"max_tokens": 7}


async def test_live_users_play_what_simulated_ones_do(tmp_path):
    path = sessions_file(tmp_path, turns=2, delay_ms=20, output_tokens=2)
    trace, crowd = load_trace(path, shared_tokens=256), Crowd(4, 2)
    async with mocker_starter() as start:
        mocker = await start()
        live = await replay(trace, mocker.url, crowd=crowd)
        await mocker.until_empty()
    assert (live.failed, live.users) == (0, 4)
    assert live.turns_per_minute == pytest.approx(live.requests / (2 * 2 / 3 / 60), abs=0.01)
    assert live.hit_rate == pytest.approx((256 + 512) / (513 + 1025), abs=0.01)
