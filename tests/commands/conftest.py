from types import SimpleNamespace

import pytest

from support.processes import Processes, free_port
from support.waiting import until


@pytest.fixture(scope="session")
def started_demo(tmp_path_factory):
    processes = Processes(tmp_path_factory.mktemp("demo"))
    port, admin_port = free_port(), free_port()
    process = processes.kvroute("demo", "--port", port, "--admin-port", admin_port)
    yield SimpleNamespace(
        process=process,
        url=f"http://127.0.0.1:{port}",
        admin_url=f"http://127.0.0.1:{admin_port}",
        admin_port=admin_port,
    )
    processes.close()


@pytest.fixture
async def demo(started_demo):
    """One demo for all the tests, past its comparison and still serving."""

    def is_serving():
        assert started_demo.process.popen.poll() is None, started_demo.process.log
        return "Ctrl-C" in started_demo.process.log

    await until(is_serving, "the demo's comparison", 150)
    return started_demo
