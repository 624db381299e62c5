"""Decides a model's children: which exist, how large each pool is, and which pods go first."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from kvroute_common.wire import Role
from kvroute_operator.manifests.endpoint import Endpoint
from kvroute_operator.manifests.group import GroupName, WorkerGroup
from kvroute_operator.manifests.model import (
    COMPONENT_LABEL,
    CONFIG_ANNOTATION,
    FOLLOWERS,
    POOL_LABEL,
    Part,
    digest,
)
from kvroute_operator.planning import fronts
from kvroute_operator.planning.drift import stamped
from kvroute_operator.planning.observed import Observed, Ref, is_ending, role_of
from kvroute_operator.scaling.autoscaler import History, Observation, decide
from kvroute_operator.scaling.coldest import coldest_first
from kvroute_operator.spec import Autoscaling, Object
from kvroute_operator.status import Scaled
from kvroute_operator.workloads import workload_for


class Scaler(NamedTuple):
    """An autoscaled pool. `scaled` is also in the status, and so outlives the operator."""

    scaled: Scaled | None = None
    history: History = History()


@dataclass
class Plan:
    manifests: list[Object] = field(default_factory=list)
    obsolete: list[Ref] = field(default_factory=list)
    # Neither made nor deleted.
    kept: list[Ref] = field(default_factory=list)
    # By pod. To be set before the manifests are applied; the lowest is removed first.
    deletion_costs: dict[str, int] = field(default_factory=dict)
    # By pod: a new CONFIG_ANNOTATION, to be set after them. None removes it.
    config_stamps: dict[str, str | None] = field(default_factory=dict)
    scalers: dict[Part, Scaler] = field(default_factory=dict)
    # Pools that will shrink once their rollout ends.
    waiting_to_shrink: list[Part] = field(default_factory=list)


def _main_role(seen: Observed) -> Role:
    """Decode workers may be unable to serve alone, so they come only after a prefill worker."""
    if seen.model.spec.prefill is None:
        return "both"
    if seen.workload("worker").role in (None, "decode"):
        return "decode"
    return "decode" if seen.progress("prefill").ready or not seen.pods("worker") else "both"


def _still_decoding(seen: Observed) -> bool:
    """Whether any worker, draining ones included, may still depend on the prefill pool."""
    role, progress = seen.workload("worker").role, seen.progress("worker")
    unsettled = role is not None and (progress.has_old_pods or not progress.current)
    return unsettled or "decode" in (role, *map(role_of, seen.pods("worker")))


def _held_by_rollout(seen: Observed, part: Part, replicas: int) -> bool:
    """Deletion costs rank within one ReplicaSet, so mid-rollout a healthy pod could be removed."""
    progress = seen.progress(part)
    rolling = progress.has_old_pods and progress.ready > 0 and not progress.stalled
    return rolling and 0 < replicas < progress.desired


def _autoscale(
    seen: Observed, role: Role, policy: Autoscaling, start: int, scaler: Scaler, now: float
) -> tuple[Scaled, History]:
    part: GroupName = "prefill" if role == "prefill" else "worker"
    scaled = scaler.scaled
    if scaled is None:
        current = seen.progress(part).desired if seen.workload(part).role else start
        scaled = Scaled(current, "the starting size")
    observation = Observation(
        now, scaled.desired_replicas, seen.routers, seen.all_routers_answered, role
    )
    replicas, reason, history = decide(policy, scaler.history, observation)
    if reason and not _held_by_rollout(seen, part, replicas):
        scaled = Scaled(replicas, reason)
    return scaled, history


def _add_pool(plan: Plan, seen: Observed, role: Role, replicas: int) -> int:
    """Returns the size that the pool is given for now."""
    group = WorkerGroup.of(seen.model, role)
    if _held_by_rollout(seen, group.name, replicas):
        plan.waiting_to_shrink.append(group.name)
        replicas = seen.progress(group.name).desired
    coldest = coldest_first(seen.routers) if seen.routers else None
    changes = workload_for(group, seen).changes(replicas, coldest)
    plan.manifests += [
        each for each in changes.manifests if each["kind"] not in seen.unserved_kinds
    ]
    plan.kept += changes.kept
    plan.deletion_costs |= changes.deletion_costs
    return replicas


def _add_pools(plan: Plan, seen: Observed, scalers: Mapping[Part, Scaler], now: float) -> None:
    spec, role = seen.model.spec, _main_role(seen)
    replicas = spec.replicas
    if spec.autoscaling:
        scaler = scalers.get("worker", Scaler())
        scaled, history = _autoscale(seen, role, spec.autoscaling, replicas, scaler, now)
        plan.scalers["worker"], replicas = Scaler(scaled, history), scaled.desired_replicas
    awake = _add_pool(plan, seen, role, replicas) > 0
    if spec.prefill is None:
        return
    # The prefill pool sleeps and wakes with the main one, never by itself.
    replicas = spec.prefill.replicas if awake else 0
    if awake and (policy := spec.prefill.autoscaling):
        policy = replace(policy, min_replicas=max(1, policy.min_replicas))
        scaler = scalers.get("prefill", Scaler())
        scaled, history = _autoscale(seen, "prefill", policy, replicas, scaler, now)
        plan.scalers["prefill"], replicas = Scaler(scaled, history), scaled.desired_replicas
    _add_pool(plan, seen, "prefill", replicas)


def _add_config(plan: Plan, seen: Observed) -> None:
    """The kubelet takes a minute to update a mounted ConfigMap, unless the pod itself changes."""
    config_maps = fronts.config_maps(seen.model)
    plan.manifests += config_maps
    stamp = digest([each["data"] for each in config_maps]) if config_maps else None
    for pod in seen.all_pods:
        metadata = pod["metadata"]
        is_reader = metadata["labels"].get(COMPONENT_LABEL) != "nats" and not is_ending(pod)
        if is_reader and metadata.get("annotations", {}).get(CONFIG_ANNOTATION) != stamp:
            plan.config_stamps[metadata["name"]] = stamp


def make_plan(seen: Observed, scalers: Mapping[Part, Scaler], now: float) -> Plan:
    model, plan = seen.model, Plan()
    _add_config(plan, seen)
    plan.manifests += fronts.bus_manifests(model)
    if not isinstance(model, Endpoint):
        _add_pools(plan, seen, scalers, now)
    plan.manifests += fronts.router_manifests(seen)
    plan.manifests = [stamped(manifest) for manifest in plan.manifests]

    wanted = {Ref.of(manifest) for manifest in plan.manifests} | set(plan.kept)
    keeps_prefill = model.spec.prefill is None and _still_decoding(seen)
    if fronts.move_awaits(seen):
        wanted |= {ref for ref, live in seen.children.items() if fronts.is_own_front(live)}
    for ref, live in seen.children.items():
        in_prefill = live["metadata"].get("labels", {}).get(POOL_LABEL) in (
            "prefill",
            FOLLOWERS["prefill"],
        )
        if not (ref in wanted or is_ending(live) or (in_prefill and keeps_prefill)):
            plan.obsolete.append(ref)
    return plan
