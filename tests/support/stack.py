"""A whole pool as real processes: nats-server, mockers with their sidecars, and routers."""

import re
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from support.processes import Process, free_port, need_proc
from support.waiting import until

MODEL = "m"
POOL = "test"
START_SECONDS = 120


@dataclass
class Worker:
    id: str
    url: str
    engine: Process
    sidecar: Process


@dataclass
class Router:
    url: str
    admin_url: str
    process: Process


def memory_mib(process, field="VmRSS"):
    need_proc()
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


class Stack:
    """Use as `async with Stack(processes) as stack`, add parts, then `await stack.ready()`."""

    def __init__(self, processes, nats_urls=None):
        self.processes = processes
        self.nats = None if nats_urls else processes.nats()
        self.pool_flags = ["--nats", ",".join(nats_urls or [self.nats.url]), "--pool", POOL]
        self.workers = []
        self.routers = []

    async def __aenter__(self):
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        return self

    async def __aexit__(self, *_):
        await self.http.close()

    def add_worker(self, *mocker_flags, engine="vllm", role="both", ranks=1, sidecar_flags=()):
        name, port = f"w{len(self.workers)}", free_port()
        url = f"http://127.0.0.1:{port}"
        shared = ["--engine", engine, "--role", role, "--dp-size", ranks]
        if engine != "trtllm":
            for flag in ("--events", "--replay"):
                shared += [flag, f"tcp://127.0.0.1:{free_port(ranks)}"]
        if engine == "sglang" and role == "prefill":
            shared += ["--bootstrap-port", free_port()]
        mocker = self.processes.kvroute(
            "mocker", "--model", MODEL, "--port", port, *shared, *mocker_flags
        )
        identity = ["--worker-id", name, "--engine-url", url, "--port", free_port()]
        sidecar = self.processes.kvroute(
            "sidecar", *self.pool_flags, *identity, *shared, *sidecar_flags
        )
        self.workers.append(Worker(name, url, mocker, sidecar))
        return self.workers[-1]

    def add_engine(self, *flags, engine="vllm"):
        """A mocker outside the pool, to compare answers with."""
        port = free_port()
        arguments = ["--model", MODEL, "--port", port, "--engine", engine, *flags]
        mocker = self.processes.kvroute("mocker", *arguments)
        return Worker("alone", f"http://127.0.0.1:{port}", mocker, None)

    def add_router(self, *flags):
        port, admin_port = free_port(), free_port()
        ports = ["--port", port, "--admin-port", admin_port]
        process = self.processes.kvroute(
            "router", *self.pool_flags, "--tokenizer", "builtin", *ports, *flags
        )
        self.routers.append(
            Router(f"http://127.0.0.1:{port}", f"http://127.0.0.1:{admin_port}", process)
        )
        return self.routers[-1]

    async def ready(self, workers=None):
        """Waits until every router is ready, with all of `workers` ready and in sync."""
        wanted = {worker.id for worker in workers or self.workers}

        async def has_all(router):
            assert router.process.popen.poll() is None, router.process.log
            ranks = await self.ranks(router)
            good = {rank["worker"] for rank in ranks if rank["state"] == "ready" and rank["synced"]}
            async with self.http.get(f"{router.admin_url}/readyz") as response:
                return wanted <= good and response.status == 200

        for router in self.routers:
            await until(lambda r=router: has_all(r), f"workers {sorted(wanted)}", START_SECONDS)

    async def ranks(self, router):
        async with self.http.get(f"{router.admin_url}/workers") as response:
            return (await response.json())["workers"]

    async def route(self, router, body):
        async with self.http.post(f"{router.admin_url}/route", json=body) as response:
            return await response.json()

    async def engine_stats(self, worker):
        async with self.http.get(f"{worker.url}/mocker/stats") as response:
            return await response.json()

    async def settled(self, workers=None):
        """Waits until no router counts a request, and no engine holds one or any of its blocks."""
        gauges = ("in_flight_requests", "queued_requests", "queued_tokens")
        gauges += ("worker_active_requests", "worker_queued_prefill_tokens")
        left = {}

        async def is_idle():
            for router in self.routers:
                for name in gauges:
                    left[router.url, name] = await self.metric(router.admin_url, f"kvroute_{name}")
            for worker in workers or self.workers:
                stats = await self.engine_stats(worker)
                for name in ("requests_in_flight", "used_blocks", "held_blocks"):
                    left[worker.id, name] = stats[name]
            return not any(left.values())

        await until(is_idle, left, timeout=60)

    async def samples(self, base_url):
        async with self.http.get(f"{base_url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return [sample for family in families for sample in family.samples]

    async def metric(self, base_url, name, **labels):
        """The sum of the series of `name` that have these labels."""
        return sum(
            sample.value
            for sample in await self.samples(base_url)
            if sample.name == name and labels.items() <= sample.labels.items()
        )
