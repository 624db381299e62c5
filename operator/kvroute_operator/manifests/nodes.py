"""The pods of a worker that spans nodes: a leader, which serves, and its followers.

Each pod has a Deployment of its own. Leader and followers need different pod specs, so they could
not share a StatefulSet, and only a Deployment reports refused pods and a missed deadline.
"""

from kvroute_operator.kinds import DEPLOYMENT, POD_GROUP
from kvroute_operator.manifests import network
from kvroute_operator.manifests.group import WorkerGroup
from kvroute_operator.manifests.model import (
    FOLLOWERS,
    NODE_RANK_LABEL,
    POOL_LABEL,
    WORKER_LABEL,
    Part,
    child_name,
)
from kvroute_operator.manifests.worker import timing, worker_template
from kvroute_operator.merge import merged
from kvroute_operator.spec import Object

# In the values of a podTemplate's labels and annotations, for schedulers that name a gang there.
WORKER_PLACEHOLDER = "$(WORKER_NAME)"
KUEUE = "kueue.x-k8s.io"


def worker_name(group: WorkerGroup, number: int) -> str:
    """With a node's rank after it, it is still a valid host name."""
    return child_name(group.model.name, f"-{group.name}-{number}-00").removesuffix("-00")


def templates(group: WorkerGroup) -> Object:
    """The leader's, with the followers' under `follower`, so that one record holds both."""
    return worker_template(group) | {"follower": worker_template(group, follows=True)}


def surroundings(group: WorkerGroup) -> list[Object]:
    """What the followers need. The last is their Service, which gives each a name in DNS."""
    model, part = group.model, FOLLOWERS[group.name]
    policies = [network.network_policy(model, part)] if model.spec.network_policy else []
    return [*policies, network.pool_service(model, part)]


def disruption_budget(group: WorkerGroup) -> Object:
    """Over leaders and followers together: evicting any pod takes its whole worker away."""
    model = group.model
    pools = [model.selector(part)[POOL_LABEL] for part in (group.name, FOLLOWERS[group.name])]
    budget = network.disruption_budget(model, group.name)
    budget["spec"]["selector"] = {
        "matchLabels": model.component("worker"),
        "matchExpressions": [{"key": POOL_LABEL, "operator": "In", "values": pools}],
    }
    return budget


def _uses_volcano(template: Object) -> bool:
    return bool(template["spec"].get("schedulerName") == "volcano")


def _gang_metadata(template: Object, worker: str, nodes: int) -> Object:
    metadata: Object = {
        kind: {
            key: worker if value == WORKER_PLACEHOLDER else value
            for key, value in template["metadata"].get(kind, {}).items()
        }
        for kind in ("labels", "annotations")
    }
    if f"{KUEUE}/queue-name" in metadata["labels"]:
        metadata["labels"][f"{KUEUE}/pod-group-name"] = worker
        metadata["annotations"][f"{KUEUE}/pod-group-total-count"] = str(nodes)
        metadata["annotations"][f"{KUEUE}/pod-group-serving"] = "true"
    if _uses_volcano(template):
        metadata["annotations"]["scheduling.k8s.io/group-name"] = worker
    return metadata


def _pod_group(group: WorkerGroup, template: Object, worker: str) -> Object:
    spec = {
        "minMember": group.engine.nodes,
        "queue": template["metadata"]["annotations"].get("scheduling.volcano.sh/queue-name"),
        "priorityClassName": template["spec"].get("priorityClassName"),
    }
    return group.model.child(POD_GROUP, group.name, worker, spec=merged({}, spec))


def _node(group: WorkerGroup, template: Object, worker: str, rank: int) -> Object:
    model, name = group.model, f"{worker}-{rank}"
    part: Part = FOLLOWERS[group.name] if rank else group.name
    identity = {WORKER_LABEL: worker, NODE_RANK_LABEL: str(rank)}
    own = {
        "metadata": merged(
            _gang_metadata(template, worker, group.engine.nodes), {"labels": identity}
        ),
        "spec": {"hostname": name, "subdomain": model.part_name(part)},
    }
    spec = {
        "replicas": 1,
        "selector": {"matchLabels": model.selector(part) | identity},
        "strategy": {"type": "Recreate"},
        "revisionHistoryLimit": 0,
        "template": merged(template, own),
        **timing(group),
    }
    return model.child(DEPLOYMENT, part, name, spec=spec)


def worker_manifests(group: WorkerGroup, recorded: Object, worker: str) -> list[Object]:
    """One worker's children. `recorded` is what `templates` gave."""
    leader = {key: value for key, value in recorded.items() if key != "follower"}
    gangs = [_pod_group(group, leader, worker)] if _uses_volcano(leader) else []
    nodes = [
        _node(group, recorded["follower"] if rank else leader, worker, rank)
        for rank in range(group.engine.nodes)
    ]
    return [*gangs, *nodes]
