"""A pool's Deployment: an engine and its sidecar in each pod."""

import json
import math

import msgspec

from kvroute_common.wire import Role
from kvroute_operator import engines
from kvroute_operator.manifests import nats, pods
from kvroute_operator.manifests.group import WorkerGroup
from kvroute_operator.manifests.model import ROLE_LABEL, Model
from kvroute_operator.manifests.spec_hash import spec_hash
from kvroute_operator.merge import merged, merged_args
from kvroute_operator.spec import Object

SPEC_HASH_ANNOTATION = "kvroute.dev/worker-spec"
TEMPLATE_ANNOTATION = "kvroute.dev/worker-template"

DRAIN_DIR = "/var/run/kvroute/drain"
# The kubelet signals the engine only once this hook ends. The sidecar sees `drain`, takes the
# worker out of routing, waits for its requests and writes `done`. No other pod can reach the files.
DRAIN_HOOK = f"touch {DRAIN_DIR}/drain; until [ -e {DRAIN_DIR}/done ]; do sleep 0.2; done"
# A failed liveness probe also runs that hook, and the files outlive the container.
UNDRAIN_HOOK = f"rm -f {DRAIN_DIR}/drain {DRAIN_DIR}/done"
ENGINE_EXIT_SECONDS = 30
STARTUP_PROBE_SECONDS = 2
# Routers get this long to find a new worker before a rollout stops an old one.
MIN_READY_SECONDS = 5


def _engine(group: WorkerGroup) -> pods.Container:
    model, worker, engine = group.model, group.model.spec.worker, group.engine
    if engine.image is None:
        container = pods.own_container(model, "engine")
        defaults: Object = {"requests": {"cpu": "20m", "memory": "96Mi"}}
    else:
        container = pods.Container({"name": "engine", "image": engine.image})
        # Ranks talk through shared memory, of which a container gets only 64 MB.
        container.mount("shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
        defaults = {}
    if count := engine.gpus:
        defaults["limits"] = {worker.gpu_resource: count}
    launch = engine.launch()
    startup_probes = max(1, math.ceil(worker.startup_seconds / STARTUP_PROBE_SECONDS))
    container.fields |= {
        "image": worker.image or container.fields["image"],
        "command": launch.command,
        "args": launch.args,
        "ports": pods.ports(http=engines.IN_POD.port, **launch.ports),
        "resources": pods.resources(defaults, worker.resources),
        "startupProbe": pods.probe("/health", "http", STARTUP_PROBE_SECONDS, startup_probes),
        "readinessProbe": pods.probe("/health", "http", 2, failures=3),
        "livenessProbe": pods.probe("/health", "http", 10, failures=6),
        "lifecycle": {
            "postStart": {"exec": {"command": ["sh", "-c", UNDRAIN_HOOK]}},
            "preStop": {"exec": {"command": ["sh", "-c", DRAIN_HOOK]}},
        },
    }
    container.set_from_pod("POD_IP", "status.podIP")
    if key := worker.api_key_secret_ref:
        container.set_from_secret("ENGINE_API_KEY", key.name, key.key)
    for name, value in launch.env.items():
        container.set(name, value)
    container.mount("drain", DRAIN_DIR)
    container.mount_files(launch.files)
    container.mount_model(model)
    container.env = merged(container.env, list(msgspec.to_builtins(worker.env or ())), "env")
    return container


def _sidecar(group: WorkerGroup) -> pods.Container:
    """It has no readiness probe: a pod must stay in service while its sidecar restarts."""
    model = group.model
    container = pods.own_container(
        model,
        "sidecar",
        command=["kvroute", "sidecar"],
        ports=pods.ports(sidecar=pods.SIDECAR_PORT),
        # Holds the engine back until the sidecar listens for its first events.
        startupProbe=pods.probe("/healthz", "sidecar", 1, failures=300),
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
    if key := model.spec.worker.api_key_secret_ref:
        container.set_from_secret("KVROUTE_ENGINE_API_KEY", key.name, key.key)
    nats.connect(container, model)
    return container


def _template(group: WorkerGroup) -> Object:
    model, worker = group.model, group.model.spec.worker
    spec: Object = {"terminationGracePeriodSeconds": worker.drain_seconds + ENGINE_EXIT_SECONDS}
    if group.engine.gpus:
        spec["tolerations"] = [
            {"key": worker.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}
        ]
    containers = _engine(group), _sidecar(group)
    template = pods.pod_template(
        model, group.name, *containers, overlay=worker.pod_template, **spec
    )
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


def _loads_adapters(template: Object) -> bool:
    return any(each["name"] == pods.CONFIG_VOLUME for each in template["spec"]["volumes"])


def _current_template(group: WorkerGroup, live: Object | None) -> tuple[Object, str]:
    """With its hash, which leaves out the adapters where the sidecar loads them."""
    whole = spec_hash(group.model, group.role)
    without = spec_hash(group.model, group.role, with_adapters=False)
    template = _recorded_template(live, without)
    if not (template and _loads_adapters(template)):
        template = _recorded_template(live, whole) or _template(group)
    return template, without if _loads_adapters(template) else whole


def worker_deployment(model: Model, role: Role, replicas: int, live: Object | None) -> Object:
    """While the user's spec is unchanged, the pods keep the template that `live` was made with.

    So a new operator restarts no GPU pod, and drift is still repaired.
    """
    group = WorkerGroup.of(model, role)
    worker, rollout = model.spec.worker, model.spec.rollout
    template, hashed = _current_template(group, live)
    deadline = rollout.deadline_seconds or worker.startup_seconds + worker.drain_seconds + 60
    manifest = pods.deployment(
        model,
        group.name,
        replicas,
        template,
        rollout.max_surge,
        minReadySeconds=MIN_READY_SECONDS,
        progressDeadlineSeconds=deadline,
    )
    manifest["metadata"]["annotations"] = {
        SPEC_HASH_ANNOTATION: hashed,
        TEMPLATE_ANNOTATION: json.dumps(template, separators=(",", ":"), ensure_ascii=False),
    }
    return manifest
