"""Many models at once. It prints the time; only the memory is asserted."""

import re
import time
from pathlib import Path

import pytest

from harness.operators import Release
from harness.waiting import wait_for

MODELS = 200


def process_figures(process):
    """Peak memory in MiB, and CPU seconds."""
    folder = Path("/proc", str(process.popen.pid))
    peak = int(re.search(r"VmHWM:\s+(\d+)", (folder / "status").read_text())[1]) / 1024
    return peak, sum(map(int, (folder / "stat").read_text().split()[13:15])) / 100


@pytest.mark.full
@pytest.mark.timeout(900)
def test_two_hundred_models_fit_in_200_mib(kube, namespace, tmp_path, capsys):
    kube.apply(
        *(
            {
                "apiVersion": "kvroute.dev/v1alpha1",
                "kind": "RoutedModel",
                "metadata": {"name": f"model-{number}", "namespace": namespace},
                "spec": {"model": "example/small"},
            }
            for number in range(MODELS)
        )
    )

    def all_have(field):
        statuses = [model.get("status", {}) for model in kube.list("RoutedModel", namespace)]
        return all(status.get(field) for status in statuses)

    release = Release(kube, tmp_path)
    try:
        operator = release.start(relayed=False).wait_until_leading()
        started = time.monotonic()
        # The log is cheaper to poll than the API server, which has work to do.
        routers = re.compile(r"applied Deployment \S+-router")
        wait_for(lambda: len(routers.findall(operator.process.log)) >= MODELS, "routers", 600)
        wait_for(lambda: all_have("url"), "every model to be reconciled", timeout=600)
        reconciled = time.monotonic() - started
        wait_for(lambda: all_have("replicas"), "every status to count its pods", timeout=600)
        settled = time.monotonic() - started
        peak, cpu = process_figures(operator.process)
    finally:
        release.close()
    with capsys.disabled():
        print(
            f"\n{MODELS} models: reconciled in {reconciled:.0f} s, settled in {settled:.0f} s; "
            f"the operator took {cpu:.0f} s of CPU and at most {peak:.0f} MiB"
        )
    assert peak < 200
