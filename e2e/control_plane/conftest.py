import pytest

from harness.operators import Release


@pytest.fixture(scope="session", autouse=True)
def crd(kube):
    kube.kubectl("apply", "-f", "crds")
    kube.kubectl("wait", "--for=condition=Established", "-f", "crds")


@pytest.fixture
def release(kube, namespace, tmp_path):
    """With rights in the test's namespace alone."""
    installed = Release(kube, tmp_path, watch_namespace=namespace)
    yield installed
    installed.close()
