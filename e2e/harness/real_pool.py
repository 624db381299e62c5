"""Real engines on the CPU, started as the operator would, behind sidecars and a router."""

import contextlib
import json
import os
import signal
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvroute_operator.engines import Addresses, engine_launch, sidecar_engine_args, template_path
from support.processes import Processes, free_port
from support.prompt_cases import SMOL

TOOLS = Path(__file__).parents[2] / ".tools"
START_SECONDS = 1200
MODEL, ADAPTER = "smol", "adapter-1"
# The second salt is one that vLLM would refuse as it is.
KEYS = {"unsalted-key": "", "first-tenant-key": "salt=one", "second-tenant-key": "salt=team/two"}
CPU_ENV = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    # Without bytecode every start takes minutes longer.
    "PYTHONDONTWRITEBYTECODE": "",
}
VLLM_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CACHE_ROOT": str(TOOLS / "vllm" / "cache"),
}
# What a user would put in `worker.args` for a small CPU engine.
VLLM_ARGS = """
--dtype float32 --enforce-eager --max-num-seqs 4 --block-size 32
--kv-cache-memory-bytes 134217728 --gpu-memory-utilization 0.05
--enable-auto-tool-choice --tool-call-parser hermes
"""


def tiny_models(engine):
    """The folder that tiny_models.py fills, with that engine's Python."""
    python, folder = TOOLS / engine / "bin" / "python", TOOLS / engine / "tiny-models"
    if not python.exists():
        pytest.fail(f"{engine} is missing: run `make e2e-{engine}`")
    if not folder.exists():
        script = Path(__file__).with_name("tiny_models.py")
        env = os.environ | CPU_ENV
        # Without -P, this folder's modules would hide installed ones of the same names.
        subprocess.run([python, "-P", script, SMOL, folder], check=True, env=env)
    return folder


class Pool:
    def __init__(self, processes, spec, env):
        self.processes, self.spec, self.env = processes, spec, env
        self.engines, self.addresses = {}, {}

    def add_engine(self, name):
        events, replay = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
        at = Addresses("127.0.0.1", free_port(), events, replay, str(self.processes.folder))
        launch = engine_launch(self.spec, "both", at)
        for file, text in launch.files.items():
            Path(at.files_dir, file).write_text(text)
        program = TOOLS / self.spec.engine / "bin" / launch.command[0]
        # In a session of its own, so that its children can be ended with it.
        argv = ["setsid", program, *launch.command[1:], *launch.args]
        env = CPU_ENV | self.env | launch.env | {"VLLM_PORT": str(free_port(20))}
        self.engines[name], self.addresses[name] = self.processes.spawn(name, argv, env), at

    def router_flags(self):
        port, admin_port = free_port(), free_port()
        self.url, self.admin_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{admin_port}"
        keys = self.processes.folder / "keys"
        keys.write_text("".join(f"{key} {attributes}\n" for key, attributes in KEYS.items()))
        template = template_path(self.spec, next(iter(self.addresses.values())))
        return [
            *("--tokenizer", self.spec.model, "--chat-template", template, "--api-keys-file", keys),
            *("--min-workers", len(self.engines), "--port", port, "--admin-port", admin_port),
        ]

    def add_sidecars_and_router(self):
        self.bus = bus = ["--nats", self.processes.nats().url, "--pool", "real"]
        for name, at in self.addresses.items():
            identity = ["--worker-id", name, "--port", free_port()]
            engine = sidecar_engine_args(self.spec, at=at)
            self.processes.kvroute("sidecar", *bus, *identity, *engine)
        flags = self.router_flags()
        self.processes.kvroute("router", *bus, *flags).wait_for_port(flags[-1])
        for name in self.engines:
            self.wait_until_ready(name)

    def engine_url(self, name):
        return f"http://127.0.0.1:{self.addresses[name].port}"

    def kill_engine(self, name):
        engine = self.engines[name].popen
        if engine.returncode is None:
            os.killpg(engine.pid, signal.SIGKILL)
            engine.wait()

    def admin(self, path, body=None, url=None):
        data = body and json.dumps(body).encode()
        with urllib.request.urlopen((url or self.admin_url) + path, data, timeout=60) as response:
            text = response.read().decode()
        return text if path == "/metrics" else json.loads(text)

    def post(self, url, body, key="unsalted-key"):
        """The answer, even if it is an error, and the worker that gave it."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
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

    def held(self, path, body):
        """By worker, the tokens of this request that the router knows to be cached there."""
        route = self.admin(f"/route?path={path}", body)
        return {each["worker"]: each["cached_tokens"] for each in route["candidates"]}

    def worker(self, name):
        return next((w for w in self.admin("/workers")["workers"] if w["worker"] == name), {})

    def wait_for(self, condition, what, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"timed out waiting for {what}"
            time.sleep(0.5)

    def wait_until_held(self, worker, path, body, tokens):
        self.wait_for(lambda: self.held(path, body)[worker] >= tokens, f"the blocks of {body}", 30)

    def are_engines_up(self):
        for engine in self.engines.values():
            assert engine.popen.poll() is None, engine.log[-4000:]
        return True

    def wait_until_ready(self, name):
        def is_ready():
            worker = self.worker(name)
            return self.are_engines_up() and worker.get("state") == "ready" and worker["synced"]

        self.wait_for(is_ready, f"the engine {name}", START_SECONDS)


@contextlib.contextmanager
def real_engines(folder, spec, env, names="ab"):
    pool = Pool(Processes(folder), spec, env)
    try:
        for name in names:
            pool.add_engine(name)
        yield pool
    finally:
        for name in pool.engines:
            pool.kill_engine(name)
        pool.processes.close()
