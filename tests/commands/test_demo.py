import json
import re
import shlex
import signal
import subprocess
import sys

import aiohttp

from support.processes import find_program, free_port
from support.waiting import until


async def test_kvroute_finishes_far_more_turns_than_either_balancer(demo):
    rows = re.findall(r"^(\S+) +(\d+) +(\d+)% ", demo.process.log, re.MULTILINE)
    assert [name for name, *_ in rows] == ["kvroute", "least-loaded", "round-robin"]
    (turns, hits), *others = [(int(turns), int(hits)) for _, turns, hits in rows]
    for their_turns, their_hits in others:
        assert turns > 1.5 * their_turns > 0
        assert hits > 2 * their_hits > 0
    assert "WARNING" not in demo.process.log


async def test_agents_keep_the_live_pool_busy_and_hit_its_caches(demo):
    async with aiohttp.ClientSession() as http:

        async def is_warm():
            async with http.get(f"{demo.admin_url}/dashboard/state") as reply:
                state = await reply.json()
            assert state["failed"] == 0
            return state["requests"] > 24 and state["status"]["actual_hit_rate"] > 0.5

        await until(is_warm, "cache hits", 120)


async def test_the_curl_line_works_as_printed(demo):
    find_program("curl", "sudo apt-get install curl")
    (line,) = re.findall(r"^curl .*", demo.process.log, re.MULTILINE)
    reply = subprocess.run([*shlex.split(line), "--noproxy", "*"], capture_output=True, text=True)
    assert reply.stdout.startswith("HTTP/1.1 200")
    assert "x-kvroute-worker: engine-" in reply.stdout
    assert '"chat.completion"' in reply.stdout


def test_with_exit_and_json_it_prints_only_the_comparison_and_ends(tmp_path, monkeypatch):
    # Neither may reach the simulations.
    monkeypatch.setenv("KVROUTE_SPEED", "none")
    (tmp_path / "coding").write_text("no trace")
    monkeypatch.chdir(tmp_path)
    shortened = "from kvroute import headline as h, main; h.USERS, h.SECONDS = 8, 90; main.main()"
    flags = ["--exit", "--json", "--port", "0", "--admin-port", "0"]
    output = subprocess.check_output([sys.executable, "-c", shortened, "demo", *flags], timeout=120)
    results = json.loads(output)
    assert list(results) == ["kv", "least-loaded", "round-robin"]
    for result in results.values():
        assert result["requests"] > result["failed"] == result["send_lag_max_ms"] == 0
        assert 0 < result["hit_rate"] < 1
        assert 0 < result["ttft_p50_ms"] <= result["ttft_p99_ms"]
        assert result["ttft_mean_ms"] > 0


async def test_ctrl_c_in_mid_comparison_ends_it_quietly(processes):
    demo = processes.kvroute("demo", "--port", free_port(), "--admin-port", free_port())
    await until(lambda: "Simulating" in demo.log, "progress", 120)
    demo.popen.send_signal(signal.SIGINT)
    assert demo.popen.wait(60) == 0
    assert "Traceback" not in demo.log
