"""`kvroute sidecar` as a process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvroute_common import wire
from kvroute_common.bus.nats import NatsBus
from kvroute_common.bus.settings import parse_servers
from kvroute_common.errors import UserError
from kvroute_common.subjects import Subjects
from kvroute_sidecar.command import command
from support.processes import free_port, need_proc
from support.waiting import until


def children(process):
    need_proc()
    pid = process.popen.pid
    return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


async def test_a_supervised_sidecar_outlives_a_crash_and_ends_on_sigterm(processes):
    nats_port, epochs = free_port(), set()
    arguments = ["--pool", "a.*", "--worker-id", "w >", "--port", free_port(), "--supervise"]
    arguments += ["--engine-url", f"http://127.0.0.1:{free_port()}", "--nats-user", "kv"]
    environment = {"KVROUTE_NATS": f"127.0.0.1:{nats_port}", "KVROUTE_NATS_PASSWORD": "s3cret"}
    sidecar = processes.kvroute("sidecar", *arguments, env=environment)
    await until(lambda: "cannot connect to NATS" in sidecar.log, "a first attempt")
    server = processes.nats("--user", "kv", "--pass", "s3cret", port=nats_port)
    bus = NatsBus(parse_servers(server.url, "kv", "s3cret"))
    await bus.subscribe(
        Subjects("a.*").all_workers,
        lambda payload: epochs.add(wire.decode_worker_message(payload).ranks[0].epoch),
    )
    await bus.start()
    await until(lambda: epochs, "a heartbeat")
    [first] = children(sidecar)
    os.kill(first, signal.SIGKILL)
    await until(lambda: len(epochs) == 2, "a heartbeat with a new epoch")
    await bus.close()

    [second] = children(sidecar)
    sidecar.popen.terminate()
    assert sidecar.popen.wait(30) == 0
    assert not Path(f"/proc/{second}").exists()
    assert "s3cret" not in sidecar.log and "Traceback" not in sidecar.log


def test_a_sidecar_does_not_load_the_routers_heavy_libraries():
    script = "import sys, kvroute_sidecar.command; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "zmq" in loaded
    assert not {"numpy", "tokenizers", "jinja2"} & set(loaded)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--engine-url 127.0.0.1:8000", "--engine-url must look like"),
        ("--advertise-url http://user:secret@host", "--advertise-url must look like"),
        ("--events 5557", "--events must look like"),
        ("--events tcp://*:5557", "in place of *"),
        ("--events tcp://127.0.0.1:1 --events-bind tcp://127.0.0.1:2", "not both"),
        ("--replay tcp://127.0.0.1:5657", "--replay needs --events"),
        ("--events tcp://127.0.0.1:5557 --replay tcp://127.0.0.1:5558 --dp-size 2", "2 apart"),
        (f"--worker-id {'w' * 254}", "--worker-id must be"),
        (f"--state-dir {os.devnull}/state", "cannot use --state-dir"),
        (f"--events-bind ipc://{os.devnull}/events", "cannot listen on"),
    ],
)
def test_a_flag_that_cannot_work_is_named(arguments, cause):
    common = [
        "--engine-url",
        f"http://127.0.0.1:{free_port()}",
        "--nats",
        f"127.0.0.1:{free_port()}",
    ]
    error = CliRunner().invoke(command, [*common, *arguments.split()]).exception
    assert isinstance(error, UserError)
    assert cause in str(error)
    assert "secret" not in str(error)
