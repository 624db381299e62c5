import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from kvroute_bench.simulate_command import command
from kvroute_bench.traces import load_trace
from kvroute_bench.traces.__main__ import export
from kvroute_common.errors import UserError


def run(arguments):
    return CliRunner().invoke(command, arguments.split(), catch_exceptions=False)


def results(arguments):
    return json.loads(run(f"{arguments} --json").stdout)


def test_json_is_one_object_keyed_by_policy():
    by_policy = results("hot --limit 20 --workers 4 --policy kv,round-robin")
    assert list(by_policy) == ["kv", "round-robin"]
    in_turn = by_policy["round-robin"]
    assert in_turn["hit_rate"] == round(16 * 8192 / (20 * 8704), 4)
    assert in_turn["pooled_lru_hit_rate"] == round(19 * 8192 / (20 * 8704), 4)
    assert in_turn["ttft_p50_ms"] < in_turn["ttft_mean_ms"] < in_turn["ttft_p99_ms"]


def test_a_sweep_runs_every_combination_and_draws_it(tmp_path):
    chart = tmp_path / "sweep.svg"
    runs = results(f"none --limit 20 --policy kv --workers 2,1+1 --speed 1,4 --chart {chart}")["kv"]
    points = [(each["workers"], each["speed"]) for each in runs]
    assert points == [("2", 1), ("2", 4), ("1+1", 1), ("1+1", 4)]
    assert runs[0]["ttft_mean_ms"] < runs[1]["ttft_mean_ms"]
    texts = set(ElementTree.parse(chart).getroot().itertext())
    assert {"kv, 1+1 workers", "none, on simulated workers"} <= texts


def test_a_chart_by_pool_size_logs_nothing(tmp_path, caplog):
    caplog.set_level("INFO")
    run(f"none --limit 3 --policy kv --workers 1,2 --chart {tmp_path / 'pools.svg'}")
    assert caplog.messages == []


@pytest.mark.parametrize("guess", [1, 8])
def test_sizing_finds_the_smallest_pool_that_meets_the_target(guess):
    base = "none --limit 60 --policy kv"
    found = results(f"{base} --workers {guess} --ttft-target-ms 90")["kv"]
    smaller = results(f"{base} --workers {int(found['workers']) - 1}")["kv"]
    assert found["ttft_p90_ms"] <= 90 < smaller["ttft_p90_ms"]


def test_a_log_of_requests_is_tokenized(tmp_path):
    def row(second, question, **fields):
        messages = [
            {"role": "system", "content": " the" * 640},
            {"role": "user", "content": question},
        ]
        return json.dumps({"timestamp": 1000 * second, "messages": messages, **fields})

    log = tmp_path / "log.jsonl"
    log.write_text("\n".join([row(0, "why"), row(5, "how"), row(10, "why", cache_salt="other")]))
    assert results(f"{log} --policy kv")["kv"]["hit_rate"] == pytest.approx(1 / 3, abs=0.02)


def test_an_exported_workload_reads_back(tmp_path):
    path = tmp_path / "agents.jsonl"
    path.write_text(CliRunner().invoke(export, ["agents", "--limit", "40"]).stdout)
    read, generated = (results(f"{each} --limit 40 --policy kv") for each in (path, "agents"))
    assert len(load_trace(str(path)).requests) == 40
    assert read["kv"]["pooled_lru_hit_rate"] == generated["kv"]["pooled_lru_hit_rate"] > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--policy kv,best", "there is no policy 'best'"),
        ("--workers 0", "not in the range"),
        ("--workers 2+", "not a valid integer"),
        ("--speed nan", "not a number"),
        ("--cache-tokens 100", "at least one block"),
        ("--chart out.txt", "must end in"),
        ("--chart /no/such/folder/out.svg", "there is no folder"),
        ("--autoscale max=3", "'max' is not one of maxReplicas"),
        ("--autoscale maxReplicas=2,minReplicas=3", "maxReplicas must be"),
        ("--ttft-target-ms 5 --workers 1", "no pool reaches a p90 TTFT of 5 ms"),
        ("--ttft-target-ms 500 --workers 1+1", "single count"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause(flags, cause):
    try:
        result = run(f"none --limit 3 {flags}")
    except UserError as error:
        assert cause in str(error)
    else:
        assert result.exit_code == 2
        assert cause in result.stderr
