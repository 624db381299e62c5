import json
import re
import shlex
import signal
import subprocess
import sys

from support.processes import find_program, free_port
from support.waiting import until


async def test_kv_hits_far_more_than_round_robin(demo):
    hit_rates = dict(re.findall(r"^(\S+) +([\d.]+)%", demo.process.log, re.MULTILINE))
    assert float(hit_rates["kv"]) > 1.5 * float(hit_rates["round-robin"]) > 0


async def test_the_curl_line_works_as_printed(demo):
    find_program("curl", "sudo apt-get install curl")
    (line,) = re.findall(r"^curl .*", demo.process.log, re.MULTILINE)
    reply = subprocess.run([*shlex.split(line), "--noproxy", "*"], capture_output=True, text=True)
    assert reply.stdout.startswith("HTTP/1.1 200")
    assert "x-kvroute-worker: engine-" in reply.stdout
    assert '"chat.completion"' in reply.stdout


def test_with_exit_and_json_it_prints_only_the_comparison_and_ends():
    shortened = "from kvroute import demo, main; demo.REQUESTS = 16; main.main()"
    flags = ["--exit", "--json", "--port", "0", "--admin-port", "0"]
    output = subprocess.check_output([sys.executable, "-c", shortened, "demo", *flags], timeout=120)
    results = json.loads(output)
    assert list(results) == ["kv", "round-robin"]
    for result in results.values():
        assert (result["requests"], result["failed"]) == (16, 0)
        assert 0 < result["hit_rate"] < 1
        assert 0 < result["ttft_p50_ms"] <= result["ttft_p99_ms"]
        assert result["ttft_mean_ms"] > 0


async def test_ctrl_c_in_mid_comparison_ends_it_quietly(processes):
    demo = processes.kvroute("demo", "--port", free_port(), "--admin-port", free_port())
    await until(lambda: "10%" in demo.log, "progress", 120)
    demo.popen.send_signal(signal.SIGINT)
    assert demo.popen.wait(60) == 0
    assert "Traceback" not in demo.log
