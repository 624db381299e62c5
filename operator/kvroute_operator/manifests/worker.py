"""A pool's Deployment: an engine and its sidecar in each pod."""

import json
from collections.abc import Callable

import msgspec

from kvroute_common.wire import Role
from kvroute_operator import engines
from kvroute_operator.manifests import nats, pods
from kvroute_operator.manifests.engine import DRAIN_DIR, DRAIN_HOOK, UNDRAIN_HOOK, engine_container
from kvroute_operator.manifests.group import WorkerGroup
from kvroute_operator.manifests.model import FOLLOWERS, ROLE_LABEL, WORKER_LABEL, Model, Part
from kvroute_operator.manifests.spec_hash import spec_hash
from kvroute_operator.merge import merged_args
from kvroute_operator.spec import Object

__all__ = ["DRAIN_DIR", "DRAIN_HOOK", "UNDRAIN_HOOK", "worker_deployment"]

SPEC_HASH_ANNOTATION = "kvroute.dev/worker-spec"
TEMPLATE_ANNOTATION = "kvroute.dev/worker-template"

ENGINE_EXIT_SECONDS = 30
# Routers get this long to find a new worker before a rollout stops an old one. Cluster DNS is
# commonly cached for 30 s, which only a simulated pool can afford to ignore.
MIN_READY_SECONDS = 5
DNS_CACHE_SECONDS = 30


def _sidecar(group: WorkerGroup) -> pods.Container:
    """It has no probes.

    A pod must stay in service while its sidecar restarts. A startup probe never passes behind a
    mesh's proxy that starts later, and stops Kubernetes 1.35.0 to 1.35.3 from restarting the
    engine. Events from before the sidecar listens are replayed.
    """
    model = group.model
    container = pods.own_container(
        model,
        "sidecar",
        command=["kvroute", "sidecar"],
        ports=pods.ports(sidecar=pods.SIDECAR_PORT),
        resources={"requests": {"cpu": "50m", "memory": "128Mi"}},
    )
    ours = engines.flags(
        {
            "--pool": model.pool_name,
            "--worker-id": "$(POD_NAME)",
            "--advertise-url": f"http://$(POD_IP):{engines.IN_POD.port}",
            "--host": "0.0.0.0",
            "--port": pods.SIDECAR_PORT,
            "--state-dir": container.mount("sidecar-state", "/var/lib/kvroute"),
            "--drain-dir": container.mount("drain", DRAIN_DIR),
            "--drain-seconds": model.spec.worker.drain_seconds,
            "--adapters-file": group.engine.loads_adapters
            and container.mount_config(model, pods.ADAPTERS_FILE),
            "--supervise": True,
            "--log-format": "json",
        }
    )
    container.fields["args"] = merged_args(ours, group.engine.sidecar_args())
    container.set_from_pod("POD_NAME", "metadata.name")
    container.set_from_pod("POD_IP", "status.podIP")
    if group.engine.nodes > 1:
        container.set_from_label("WORKER_NAME", WORKER_LABEL)
    if key := model.spec.worker.api_key_secret_ref:
        container.mount_engine_keys(key.name, key.key)
    nats.connect(container, model)
    return container


def _without_sidecar(template: Object) -> None:
    """What the user's podTemplate sets for the sidecar would otherwise make one, with no image."""
    given = template["spec"].pop("initContainers", ())
    if others := [each for each in given if each.get("name") != "sidecar"]:
        template["spec"]["initContainers"] = others


def worker_template(group: WorkerGroup, follows: bool = False) -> Object:
    model, worker = group.model, group.model.spec.worker
    spec: Object = {"terminationGracePeriodSeconds": worker.drain_seconds + ENGINE_EXIT_SECONDS}
    if group.engine.gpus:
        spec["tolerations"] = [
            {"key": worker.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}
        ]
    containers = [engine_container(group, follows), *([] if follows else [_sidecar(group)])]
    part: Part = FOLLOWERS[group.name] if follows else group.name
    template = pods.pod_template(model, part, *containers, overlay=worker.pod_template, **spec)
    if follows:
        _without_sidecar(template)
    template["metadata"]["labels"][ROLE_LABEL] = group.role
    return template


def _recorded_template(live: Object | None, hashed: str) -> Object | None:
    annotations = live["metadata"].get("annotations", {}) if live else {}
    if annotations.get(SPEC_HASH_ANNOTATION) != hashed:
        return None
    try:
        return msgspec.json.decode(annotations.get(TEMPLATE_ANNOTATION, ""), type=Object)
    except msgspec.DecodeError:
        return None


def _on_its_release(group: WorkerGroup, live: Object | None) -> WorkerGroup:
    """Hand-offs need one engine release in both pools, so a new default moves neither of them."""
    hashed = live and live["metadata"].get("annotations", {}).get(SPEC_HASH_ANNOTATION)
    old = _recorded_template(live, hashed) if hashed else None
    if not old or group.model.spec.worker.image or group.role == "both":
        return group
    image = old["spec"]["containers"][0]["image"]
    was_split = old["metadata"]["labels"][ROLE_LABEL] == group.role
    return group.with_image(image) if was_split and image in group.engine.earlier_images else group


def _loads_adapters(template: Object) -> bool:
    return any(each["name"] == pods.CONFIG_VOLUME for each in template["spec"]["volumes"])


def current_template(
    group: WorkerGroup, live: Object | None, make: Callable[[WorkerGroup], Object]
) -> tuple[Object, dict[str, str]]:
    """With the annotations that record it. The hash leaves out adapters that a sidecar loads."""
    whole = spec_hash(group.model, group.role)
    without = spec_hash(group.model, group.role, with_adapters=False)
    template = _recorded_template(live, without)
    if not (template and _loads_adapters(template)):
        template = _recorded_template(live, whole) or make(_on_its_release(group, live))
    return template, {
        SPEC_HASH_ANNOTATION: without if _loads_adapters(template) else whole,
        TEMPLATE_ANNOTATION: json.dumps(template, separators=(",", ":"), ensure_ascii=False),
    }


def timing(group: WorkerGroup) -> Object:
    """When a Deployment counts a new worker as available, and when as stalled."""
    worker, rollout = group.model.spec.worker, group.model.spec.rollout
    wait = MIN_READY_SECONDS + (0 if group.engine.is_simulated else DNS_CACHE_SECONDS)
    deadline = rollout.deadline_seconds or worker.startup_seconds + worker.drain_seconds + 60
    return {"minReadySeconds": wait, "progressDeadlineSeconds": max(deadline, wait + 5)}


def worker_deployment(model: Model, role: Role, replicas: int, live: Object | None) -> Object:
    """While the user's spec is unchanged, the pods keep the template that `live` was made with.

    So a new operator restarts no GPU pod, and drift is still repaired.
    """
    group = WorkerGroup.of(model, role)
    template, record = current_template(group, live, worker_template)
    surge = model.spec.rollout.max_surge
    manifest = pods.deployment(model, group.name, replicas, template, surge, **timing(group))
    manifest["metadata"]["annotations"] = record
    return manifest
