"""Starts processes, reads what they cost, and ends them."""

import asyncio
import inspect
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import aiohttp

from benchmarks.peers import Peers

ROOT = Path(__file__).parents[2]
MIB = 2**20
# Below the kernel's range for outgoing connections, so that none takes a port before it is bound.
PORTS = range(20_000, 32_000)


@dataclass(frozen=True)
class Setup:
    peers: Peers
    logs: Path
    trace: Path | None


class BenchmarkError(Exception):
    """The run went wrong, so its figures would mean nothing."""


def memory_bytes(pid: int, field: str = "VmRSS") -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def cpu_seconds(pid: int) -> float:
    """User and system time of all threads, from the clock that clock_getcpuclockid(3) names."""
    return time.clock_gettime(~pid << 3 | 2)


def find_program(name: str, package: str) -> str:
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if path is None:
        raise BenchmarkError(f"{name} is missing: run `sudo apt-get install {package}`")
    return path


class Rig:
    def __init__(self, setup: Setup, name: str) -> None:
        self.peers = setup.peers
        self._logs = setup.logs / name
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._ports = iter(random.sample(PORTS, len(PORTS)))

    async def __aenter__(self) -> Self:
        self._logs.mkdir(parents=True, exist_ok=True)
        self._home = tempfile.mkdtemp()
        self.http = aiohttp.ClientSession(
            # Engines close an idle connection after five seconds.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(total=120),
        )
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            error.add_note(f"in the run of {self._logs.name}")
        for process in self._processes.values():
            process.kill()
            process.wait()
        await self.http.close()
        shutil.rmtree(self._home)

    def free_port(self) -> int:
        while True:
            with socket.socket() as probe:
                try:
                    probe.bind(("127.0.0.1", port := next(self._ports)))
                except OSError:
                    continue
            return port

    def spawn(self, name: str, *argv: object, **settings: object) -> int:
        """Returns the process id. Of our own environment, the child sees little."""
        inherited = {key: os.environ.get(key, "") for key in ("PATH", "KVROUTE_NATIVE")}
        ours = {"HOME": self._home, "TMPDIR": self._home, "HF_HUB_OFFLINE": 1, "NO_COLOR": 1}
        environment = {key: str(value) for key, value in (inherited | ours | settings).items()}
        with (self._logs / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                list(map(str, argv)), env=environment, cwd=self._home, stdout=log, stderr=log
            )
        return self._processes[name].pid

    def spawn_module(self, name: str, module: str, *arguments: object) -> int:
        return self.spawn(name, sys.executable, "-m", module, *arguments, PYTHONPATH=ROOT)

    def write(self, name: str, text: str) -> Path:
        path = Path(self._home, name)
        path.write_text(text)
        return path

    def nats(self) -> str:
        port, program = self.free_port(), find_program("nats-server", "nats-server")
        self.spawn("nats", program, "-a", "127.0.0.1", "-p", port)
        return f"nats://127.0.0.1:{port}"

    async def get(self, url: str) -> bytes:
        async with self.http.get(url, raise_for_status=True) as response:
            return await response.read()

    async def until(self, condition: Callable[[], Any | Awaitable[Any]], what: str) -> None:
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            for name, process in self._processes.items():
                if process.poll() is not None:
                    raise BenchmarkError(f"{name} exited while waiting for {what}")
            try:
                value = condition()
                if await value if inspect.isawaitable(value) else value:
                    return
            except aiohttp.ClientError:
                pass
            await asyncio.sleep(0.1)
        raise BenchmarkError(f"timed out waiting for {what}")

    async def until_up(self, url: str) -> None:
        async def answers() -> bool:
            await self.get(url)
            return True

        await self.until(answers, url)
