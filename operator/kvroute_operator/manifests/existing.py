"""For `spec.existing`: Services that list the user's pods, and the pod that follows them."""

from kvroute_operator import engines
from kvroute_operator.kinds import SERVICE
from kvroute_operator.manifests import nats, network, pods
from kvroute_operator.manifests.model import Model, child_name
from kvroute_operator.merge import merged_args
from kvroute_operator.spec import Existing, Object


def _ready_name(model: Model) -> str:
    return child_name(model.name, "-ready")


def _watcher(model: Model, existing: Existing) -> Object:
    container = pods.own_container(
        model,
        "watcher",
        command=["kvroute", "watch"],
        resources={"requests": {"cpu": "100m", "memory": "256Mi"}},
    )
    ours = {
        "--pool": model.pool_name,
        "--engine": engines.dialect(model.spec),
        "--discover-dns": f"{model.host('worker')}:{existing.port}",
        "--ready-dns": f"{_ready_name(model)}.{model.namespace}.svc:{existing.port}",
        "--events-port": existing.events_port,
        "--replay-port": existing.replay_port,
        "--state-dir": container.mount("state", "/var/lib/kvroute"),
        "--log-format": "json",
    }
    container.fields["args"] = merged_args(engines.flags(ours), None)
    if key := model.spec.worker.api_key_secret_ref:
        container.mount_engine_keys(key.name, key.key)
    nats.connect(container, model)
    template = pods.pod_template(model, "watcher", container, overlay=existing.pod_template)
    # No surge: two at once would speak for the same workers. Routers carry on meanwhile.
    return pods.deployment(model, "watcher", 1, template, max_surge=0)


def existing_manifests(model: Model) -> list[Object]:
    existing = model.spec.existing
    assert existing is not None
    ports = {"http": existing.port, "events": existing.events_port, "replay": existing.replay_port}
    listed = network.pool_service(model, "worker")
    listed["spec"] |= {
        "selector": dict(existing.selector),
        "ports": network.tcp_ports(**{name: port for name, port in ports.items() if port}),
    }
    only_ready = {k: v for k, v in listed["spec"].items() if k != "publishNotReadyAddresses"}
    return [
        listed,
        model.child(SERVICE, "worker", _ready_name(model), spec=only_ready),
        _watcher(model, existing),
    ]
