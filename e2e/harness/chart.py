"""The chart, installed with the image that run.sh built."""

import yaml

from harness.kube import ROOT

IMAGE_REPOSITORY = "localhost/kvroute"
IMAGE = f"{IMAGE_REPOSITORY}:e2e"
NEXT_IMAGE = f"{IMAGE_REPOSITORY}:e2e-next"
RELEASE = "kvroute"
NAMESPACE = "kvroute-system"


def nats_image():
    return yaml.safe_load((ROOT / "charts/kvroute/values.yaml").read_text())["nats"]["image"]


def make_restricted_namespace(kube, name):
    """Every pod of ours runs in one, so no test passes unless they meet that level."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    kube.apply(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
    )


def install(kube, image=IMAGE, source="charts/kvroute", **values):
    """Installs or upgrades, and waits for the operator."""
    values["image.repository"], values["image.tag"] = image.split(":")
    values["nats.image"] = nats_image()
    make_restricted_namespace(kube, NAMESPACE)
    settings = [f"--set={name}={value}" for name, value in values.items()]
    kube.helm("upgrade", "--install", RELEASE, source, "-n", NAMESPACE, *settings)
    wait_for_operator(kube)


def wait_for_operator(kube):
    kube.kubectl("rollout", "status", "deployment", "-n", NAMESPACE, "--timeout=5m")
