"""Real processes on loopback: nats-server and kvroute's own commands."""

import os
import random
import shutil
import socket
import subprocess
import sys
import time

import pytest

# Below the kernel's range for outgoing connections, so that none takes a port before it is bound.
PORTS = range(10_000, 20_000)
_handed_out = set()


def free_port(count=1):
    """The first of `count` free ports in a row."""
    while True:
        first = random.SystemRandom().choice(PORTS)
        ports = range(first, first + count)
        if _handed_out.isdisjoint(ports) and all(map(_is_free, ports)):
            _handed_out.update(ports)
            return first


def _is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def cannot_run(cause):
    """CI must run every test. Elsewhere, a machine may lack what one needs."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(cause)


def find_program(name, install_command):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if path is None:
        cannot_run(f"{name} is missing: run `{install_command}`")
    return path


def need_proc():
    if not os.path.exists("/proc/self"):
        cannot_run("this test reads Linux's /proc")


class Process:
    """A child process that can be killed and started again with the same arguments."""

    def __init__(self, argv, log_path, env=None):
        self.argv = [str(argument) for argument in argv]
        self.log_path = log_path
        self.env = {**os.environ, **(env or {})}
        self.start()

    def start(self):
        with self.log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                self.argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.env
            )

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for_port(self, port, timeout=60):
        deadline = time.monotonic() + timeout
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return
            assert self.popen.poll() is None, f"{self.argv} exited:\n{self.log}"
            assert time.monotonic() < deadline, f"{self.argv} never listened:\n{self.log}"
            time.sleep(0.02)


class Processes:
    """Starts processes with logs in one folder, and ends them all."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def spawn(self, name, argv, env=None):
        process = Process(argv, self.folder / f"{len(self.started)}-{name}.log", env)
        self.started.append(process)
        return process

    def kvroute(self, command, *arguments, env=None):
        return self.spawn(command, [sys.executable, "-m", "kvroute", command, *arguments], env)

    def nats(self, *arguments, port=None):
        """A listening nats-server, with `port` and `url` attributes."""
        port = port or free_port()
        program = find_program("nats-server", "sudo apt-get install nats-server")
        process = self.spawn("nats", [program, "-a", "127.0.0.1", "-p", port, *arguments])
        process.port, process.url = port, f"nats://127.0.0.1:{port}"
        process.wait_for_port(port)
        return process

    def close(self):
        for process in self.started:
            process.kill()
