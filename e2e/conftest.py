import os
import uuid

import pytest

from harness.kube import Kube
from support.processes import Processes

pytest.register_assert_rewrite("harness.engine_checks")


@pytest.fixture(scope="session")
def kube(tmp_path_factory):
    # The tests install and delete freely, so they never use a cluster that happens to be current.
    if "KVROUTE_E2E_CLUSTER" not in os.environ:
        pytest.fail("these tests need a throwaway cluster: run them with e2e/run.sh")
    return Kube(tmp_path_factory.mktemp("kube") / "discovery.json")


@pytest.fixture
def namespace(kube):
    name = f"test-{uuid.uuid4().hex[:8]}"
    kube.kubectl("create", "namespace", name)
    yield name
    kube.delete("Namespace", name)


@pytest.fixture
def processes(tmp_path):
    started = Processes(tmp_path)
    yield started
    started.close()
