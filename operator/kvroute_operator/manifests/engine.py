"""The engine's container."""

import math
from collections.abc import Iterator

import msgspec

from kvroute_operator import engines
from kvroute_operator.manifests import pods
from kvroute_operator.manifests.group import WorkerGroup
from kvroute_operator.manifests.model import NODE_RANK_LABEL, WORKER_LABEL
from kvroute_operator.merge import container_resources, merged
from kvroute_operator.quantities import GIB, amount, memory
from kvroute_operator.spec import InvalidSpecError, Object, Worker

DRAIN_DIR = "/var/run/kvroute/drain"
# The kubelet signals the engine only once this hook ends. The sidecar sees `drain`, takes the
# worker out of routing, waits for its requests and writes `done`. No other pod can reach the files.
DRAIN_HOOK = f"touch {DRAIN_DIR}/drain; until [ -e {DRAIN_DIR}/done ]; do sleep 0.2; done"
# A failed liveness probe also runs that hook, and the files outlive the container.
UNDRAIN_HOOK = f"rm -f {DRAIN_DIR}/drain {DRAIN_DIR}/done"
# The kernel drops a signal for which a container's first process has no handler, and the pod would
# keep its GPUs for the whole grace period. An engine sets one only after its imports, or once
# loaded. This waits while the bit for SIGTERM, 0x4000, is clear. An init program needs no handler.
AWAIT_HANDLER = (
    "while readlink /proc/1/exe | grep -q python"
    " && grep -q '^SigCgt:.*[0-389ab]...$' /proc/1/status; do sleep 0.2; done"
)
STARTUP_PROBE_SECONDS = 2
# A follower's engine must outlive its leader's drain, so this hook ends when the leader does.
FOLLOW_HOOK = """\
import contextlib, http.client, os, socket, sys, time
with contextlib.suppress(OSError, http.client.HTTPException):
    address = socket.gethostbyname(os.environ["LEADER_HOST"])
    while True:
        connection = http.client.HTTPConnection(address, int(sys.argv[1]), timeout=10)
        connection.request("GET", "/health")
        if connection.getresponse().status != 200:
            break
        time.sleep(1)
"""
# Engines keep weights and compiled kernels under their home.
HOME_DIR = "/var/cache/kvroute"
MEMORY_PER_GPU = 8 * GIB


def _resources(group: WorkerGroup) -> Object:
    worker, engine = group.model.spec.worker, group.engine
    if engine.is_simulated:
        requests = {"cpu": "20m", "memory": "96Mi"}
    else:
        # A busy process for each GPU, and the API server.
        processes = max(1, engine.gpus)
        needed = processes * MEMORY_PER_GPU + engine.host_cache_bytes
        requests = {"cpu": str(processes + 1), "memory": memory(needed)}
    limits = {worker.gpu_resource: engine.gpus} if engine.gpus else {}
    if worker.rdma:
        limits[worker.rdma.resource] = worker.rdma.count
    return pods.resources({"requests": requests, "limits": limits}, worker.resources)


def _conflicts(group: WorkerGroup) -> Iterator[str]:
    yield from group.engine.conflicts()
    tier = 0 if group.engine.is_simulated else group.engine.host_cache_bytes
    overlay = container_resources(group.model.spec.worker.pod_template, "engine")
    for kind, amounts in merged(_resources(group), overlay).items():
        if tier and "memory" in amounts and amount(amounts["memory"]) <= tier:
            yield (
                f"resources.{kind}.memory is {amounts['memory']}, but must hold "
                f"hostCache ({memory(tier)}) and the engine itself"
            )


def _security_context(group: WorkerGroup) -> Object:
    if group.model.settings.arbitrary_user:
        return pods.UNPRIVILEGED
    return {"capabilities": {"add": ["IPC_LOCK"]}} if group.model.spec.worker.rdma else {}


def _has_own_home(worker: Worker) -> bool:
    """Whether the user has named a home, or mounted something in root's."""
    overlay = msgspec.json.encode(worker.pod_template)
    return b'"mountPath":"/root' in overlay or any(each.name == "HOME" for each in worker.env or ())


def _give_home(container: pods.Container, worker: Worker) -> None:
    """One that outlives the container, and that any user id can write."""
    volume = worker.cache_volume
    if volume or not _has_own_home(worker):
        claim = {"persistentVolumeClaim": {"claimName": volume.claim_name}} if volume else None
        container.set("HOME", container.mount("engine-home", HOME_DIR, claim, writable=True))
        container.set("HF_HOME", f"{HOME_DIR}/.cache/huggingface")
    # PyTorch looks its user's name up, and the image need not have one for this id.
    container.set("USER", "kvroute")


def _before_stop(group: WorkerGroup, script: str, *arguments: str) -> Object:
    steps = script if group.engine.is_simulated else f"{script}; {AWAIT_HANDLER}"
    return {"exec": {"command": ["sh", "-c", steps, *arguments]}}


def _serving(group: WorkerGroup, launch: engines.Launch) -> Object:
    probes = max(1, math.ceil(group.model.spec.worker.startup_seconds / STARTUP_PROBE_SECONDS))
    return {
        "ports": pods.ports(http=engines.IN_POD.port, **launch.ports),
        "startupProbe": pods.probe("/health", "http", STARTUP_PROBE_SECONDS, probes),
        "readinessProbe": pods.probe("/health", "http", 2, failures=3),
        "livenessProbe": pods.probe("/health", "http", 10, failures=6),
        "lifecycle": {
            "postStart": {"exec": {"command": ["sh", "-c", UNDRAIN_HOOK]}},
            "preStop": _before_stop(group, DRAIN_HOOK),
        },
    }


def engine_container(group: WorkerGroup, follows: bool = False) -> pods.Container:
    """Raises InvalidSpecError. Pods that keep a recorded template never come here."""
    if conflict := next(_conflicts(group), None):
        raise InvalidSpecError(f"{group.name}: {conflict}")
    model, worker, engine = group.model, group.model.spec.worker, group.launcher(follows)
    if engine.is_simulated:
        container = pods.own_container(model, "engine")
    else:
        container = pods.Container(
            {"name": "engine", "image": engine.image, "securityContext": _security_context(group)}
        )
        # Ranks talk through shared memory, of which a container gets only 64 MB.
        container.mount("shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    launch = engine.launch()
    container.fields |= {
        "image": worker.image or container.fields["image"],
        "command": launch.command,
        "args": launch.args,
        "resources": _resources(group),
    }
    if engine.nodes > 1:
        container.set_from_label("WORKER_NAME", WORKER_LABEL)
        container.set_from_label("NODE_RANK", NODE_RANK_LABEL)
    if follows:
        # It has no probes: only the leader can tell whether the worker is well.
        hook = _before_stop(group, 'python3 -c "$0" "$1"', FOLLOW_HOOK, str(engine.at.port))
        container.fields["lifecycle"] = {"preStop": hook}
        container.set("LEADER_HOST", engine.at.hosts[0])
    else:
        container.fields |= _serving(group, launch)
        container.mount("drain", DRAIN_DIR)
    container.set_from_pod("POD_IP", "status.podIP")
    if key := worker.api_key_secret_ref:
        container.set_from_secret("ENGINE_API_KEY", key.name, key.key)
    for name, value in launch.env.items():
        container.set(name, value)
    container.mount_files(launch.files)
    container.mount_model(model)
    _give_home(container, worker)
    container.env = merged(container.env, list(msgspec.to_builtins(worker.env or ())), "env")
    return container
