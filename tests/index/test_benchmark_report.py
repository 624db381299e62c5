"""The benchmarks' verdicts. The benchmarks themselves are timed, so they are not tests."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import report

    return report


def test_a_row_is_judged_by_its_own_figure_or_by_its_ratio_to_the_peer(report):
    def verdict(ours, limit, **more):
        return report.Row("what", "ms", ours, limit, **more).verdict

    assert [verdict(20, 20), verdict(21, 20)] == ["met", "MISSED"]
    assert [verdict(ours, 1, at_least=True) for ours in (3, 0.9)] == ["met", "MISSED"]
    assert [verdict(ours, 0.5, peers_figure=100) for ours in (50, 51)] == ["met", "MISSED"]
    assert [verdict(None, 1), verdict(5, None)] == ["not run", ""]


def test_the_median_run_keeps_its_own_peer_and_the_worse_of_two_counts(report):
    pairs = [(10, 100), (90, 100), (200, 400)]
    runs = [[report.Row("what", "ms", ours, 1, peers_figure=theirs)] for ours, theirs in pairs]
    assert report.median_rows(runs) == runs[2]
    assert report.median_rows(runs[:2]) == runs[1]


def test_rows_that_need_the_trace_say_so(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "ttft-2", "--out", tmp_path]
    assert "needs --trace" in subprocess.check_output(command, cwd=ROOT, text=True)
    (row,) = json.loads((tmp_path / "results-ttft-2.json").read_text())["rows"]
    assert row["result"] == "not run"
