import pytest

from harness import chart
from harness.client import Client
from harness.kube import run
from harness.namespace import Namespace


@pytest.fixture(scope="session", autouse=True)
def operator(kube):
    chart.install(kube)


@pytest.fixture(scope="session")
def client(kube):
    yield Client(kube)
    kube.kubectl("delete", "pod/client", "--namespace=default", "--now")


@pytest.fixture
def restore_chart(kube):
    yield
    chart.install(kube)


@pytest.fixture
def namespace(kube, client):
    with Namespace(kube, client) as made:
        yield made


@pytest.fixture(scope="module")
def module_namespace(kube, client):
    with Namespace(kube, client) as made:
        yield made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """The cluster is gone by the time anyone reads a failure, so the report describes it."""
    report = yield
    if report.failed:
        report.sections.append(("cluster", describe_cluster()))
    return report


def describe_cluster():
    def kubectl(*arguments):
        result = run("kubectl", "--request-timeout=20s", *arguments, check=False)
        return result.stdout + result.stderr

    logs = ("logs", "--all-containers", "--prefix", "--ignore-errors", "--tail=20")
    parts = [
        kubectl("get", "pods", "--all-namespaces", "--output=wide"),
        kubectl("get", "rmodel", "--all-namespaces", "--output=jsonpath={.items[*].status}"),
        kubectl("events", "--all-namespaces", "--types=Warning")[-3000:],
    ]
    ours = "--selector=app.kubernetes.io/name=kvroute,app.kubernetes.io/component!=nats"
    for namespace in kubectl("get", "namespaces", "--output=name").split():
        parts.append(kubectl(*logs, ours, "-n", namespace.removeprefix("namespace/")))
    return "\n".join(part for part in parts if "No resources found" not in part)
