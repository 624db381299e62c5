import logging
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support.processes import Processes

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def restored_logging():
    """A command that runs inside a test configures logging for the whole process."""
    handlers, level = logging.root.handlers[:], logging.root.level
    yield
    logging.root.handlers[:] = handlers
    logging.root.setLevel(level)
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("kvroute"):
            logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture
def processes(tmp_path):
    started = Processes(tmp_path)
    yield started
    started.close()


@pytest.fixture(scope="session")
def outside_data():
    """The folder of public traces, which the repository does not carry."""
    folder = os.environ.get("KVROUTE_TEST_DATA")
    if not folder:
        pytest.skip("set KVROUTE_TEST_DATA to a folder with traces/conversation_trace.jsonl")
    return Path(folder)
