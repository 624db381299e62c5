"""Two real vLLM servers on the CPU, started as the operator would, behind sidecars and a router."""

import json
import os
import signal
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvroute_operator.engines import Addresses, engine_launch, sidecar_engine_args, template_path
from kvroute_operator.spec import Spec, Worker
from support.processes import Processes, free_port
from support.prompt_cases import SMOL, TOOLS_TEMPLATE

VENV = Path(__file__).parents[2] / ".tools" / "vllm"
START_SECONDS = 1200
# What a user would put in `worker.args`: a small CPU engine, and routes for comparing tokens.
USER_ARGS = """
--dtype float32 --enforce-eager --max-model-len 4096 --max-num-seqs 4 --block-size 32
--kv-cache-memory-bytes 402653184 --gpu-memory-utilization 0.15
--enable-auto-tool-choice --tool-call-parser hermes
--enable-scale-out --trust-request-chat-template
"""
SPEC = Spec(
    model=SMOL,
    served_model_name="smol",
    chat_template=TOOLS_TEMPLATE.read_text(),
    worker=Worker(gpus=0, args=tuple(USER_ARGS.split())),
)
CPU_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_CACHE_ROOT": str(VENV / "cache"),
    # Without bytecode every start takes minutes longer.
    "PYTHONDONTWRITEBYTECODE": "",
}


class Pool:
    def __init__(self, processes):
        self.processes = processes
        self.engines, self.addresses = {}, {}
        self._flags = ["--nats", processes.nats().url, "--pool", "vllm"]

    def add_worker(self, name):
        events, replay = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
        at = Addresses("127.0.0.1", free_port(), events, replay, str(self.processes.folder))
        launch = engine_launch(SPEC, "both", at)
        for file, text in launch.files.items():
            Path(at.files_dir, file).write_text(text)
        identity = ["--worker-id", name, "--port", free_port()]
        self.processes.kvroute(
            "sidecar", *self._flags, *identity, *sidecar_engine_args(SPEC, at=at)
        )
        # In a session of its own, so that its children can be ended with it.
        argv = ["setsid", VENV / "bin" / launch.command[0], *launch.command[1:], *launch.args]
        env = CPU_ENV | launch.env | {"VLLM_PORT": str(free_port(20))}
        self.engines[name], self.addresses[name] = self.processes.spawn(name, argv, env), at

    def add_router(self):
        port, admin_port = free_port(), free_port()
        self.url, self.admin_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{admin_port}"
        template = template_path(SPEC, next(iter(self.addresses.values())))
        flags = ["--tokenizer", SMOL, "--chat-template", template, "--min-workers", 2]
        ports = ["--port", port, "--admin-port", admin_port]
        self.processes.kvroute("router", *self._flags, *flags, *ports).wait_for_port(admin_port)

    def engine_url(self, name):
        return f"http://127.0.0.1:{self.addresses[name].port}"

    def kill_engine(self, name):
        engine = self.engines[name].popen
        if engine.returncode is None:
            os.killpg(engine.pid, signal.SIGKILL)
            engine.wait()

    def admin(self, path, body=None):
        data = body and json.dumps(body).encode()
        with urllib.request.urlopen(self.admin_url + path, data, timeout=60) as response:
            text = response.read().decode()
        return text if path == "/metrics" else json.loads(text)

    def post(self, url, body):
        """The answer, even if it is an error, and the worker that gave it."""
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        try:
            response = urllib.request.urlopen(request, timeout=600)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return json.load(response), response.headers["x-kvroute-worker"]

    def self_checks(self):
        """Counts by check and result."""
        families = text_string_to_metric_families(self.admin("/metrics"))
        return {
            (sample.labels["check"], sample.labels["result"]): int(sample.value)
            for family in families
            for sample in family.samples
            if sample.name == "kvroute_self_checks_total"
        }

    def worker(self, name):
        return next((w for w in self.admin("/workers")["workers"] if w["worker"] == name), {})

    def wait_for(self, condition, what, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"timed out waiting for {what}"
            time.sleep(0.5)

    def wait_until_ready(self, name):
        def is_ready():
            engine, worker = self.engines[name], self.worker(name)
            assert engine.popen.poll() is None, engine.log[-4000:]
            return worker.get("state") == "ready" and worker["synced"]

        self.wait_for(is_ready, f"the engine {name}", START_SECONDS)


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    if not (VENV / "bin" / "vllm").exists():
        pytest.fail("vLLM is missing: run `make e2e-vllm`")
    processes = Processes(tmp_path_factory.mktemp("vllm"))
    pool = Pool(processes)
    try:
        for name in ("a", "b"):
            pool.add_worker(name)
        pool.add_router()
        for name in pool.engines:
            pool.wait_until_ready(name)
        yield pool
    finally:
        for name in pool.engines:
            pool.kill_engine(name)
        processes.close()
