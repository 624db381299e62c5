import re
import shlex
import signal
import subprocess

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


async def test_ctrl_c_in_mid_comparison_ends_it_quietly(processes):
    demo = processes.kvroute("demo", "--port", free_port(), "--admin-port", free_port())
    await until(lambda: "10%" in demo.log, "progress", 120)
    demo.popen.send_signal(signal.SIGINT)
    assert demo.popen.wait(60) == 0
    assert "Traceback" not in demo.log
