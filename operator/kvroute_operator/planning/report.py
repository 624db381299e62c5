"""A model's status, and the Events that its changes call for."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from kvroute_common.status import PoolStatus
from kvroute_operator.manifests.endpoint import Endpoint
from kvroute_operator.manifests.model import Part
from kvroute_operator.manifests.network import public_url
from kvroute_operator.planning.fronts import move_awaits
from kvroute_operator.planning.gateway_report import gateway_conditions
from kvroute_operator.planning.observed import Observed
from kvroute_operator.planning.plan import Plan
from kvroute_operator.planning.problems import Problem, pool_problem, problems
from kvroute_operator.status import Condition, Pods, Scaled, Status

MAX_MESSAGE_LENGTH = 1000
# These are False for a while in the normal course of things.
UNALARMING = {"Starting", "RollingOut", "Moving", "LoadingAdapters"}
# What Flux and other users of kstatus read. They repeat `RolledOut`.
RECONCILING, STALLED = "Reconciling", "Stalled"


class Event(NamedTuple):
    type: Literal["Normal", "Warning"]
    reason: str
    message: str


def _parts(seen: Observed) -> list[Part]:
    spec = seen.model.spec
    used: dict[Part, object] = {
        "worker": not isinstance(seen.model, Endpoint),
        "prefill": spec.prefill,
        "watcher": spec.existing,
        "router": True,
        "nats": spec.nats is None,
    }
    return [part for part, is_used in used.items() if is_used]


def _problem(seen: Observed, parts: Sequence[Part]) -> Problem | None:
    return next((problem for part in parts for problem in problems(seen, part)), None)


def _awaited(seen: Observed) -> list[Part]:
    """Some of a user's own pods may never answer, and one that does is all that we wait for."""
    is_found = seen.model.spec.existing and seen.progress("worker").ready
    return [part for part in _parts(seen) if not (part == "worker" and is_found)]


def _counts(seen: Observed, parts: Sequence[Part]) -> str:
    def count(part: Part) -> str:
        if part == "worker" and seen.model.spec.existing:
            return "waiting for the routers to find your engines"
        pods = seen.progress(part)
        updated = f" and {pods.updated} updated" if pods.has_old_pods else ""
        return f"{pods.ready} of {pods.desired} {part} pods ready{updated}"

    return ", ".join(map(count, parts))


def _routers_know_workers(seen: Observed) -> bool:
    """As far as can be told: from outside the cluster no router answers."""
    workers = seen.progress("worker").ready + seen.progress("prefill").ready
    return seen.all_routers_asked and all(
        sum(each.state == "ready" for each in router.workers) >= workers for router in seen.routers
    )


def _ready(seen: Observed, was: Condition | None) -> Condition:
    """It takes every pod to become Ready, and one router and one worker to stay so."""
    spec, workers, parts = seen.model.spec, seen.progress("worker"), _awaited(seen)
    was_ready = was is not None and was.status == "True" and was.reason != "ScaledToZero"
    if workers.desired == 0 and not spec.autoscaling:
        return Condition("Ready", "True", "ScaledToZero", "replicas is 0")
    short = [part for part in parts if seen.progress(part).ready < seen.progress(part).desired]
    if failure := pool_problem(seen):
        return Condition("Ready", "False", *failure)
    problem = _problem(seen, short or parts)
    # An endpoint's routers are ready before they have read of a new model.
    is_known = was_ready or not seen.endpoint or seen.all_routers_asked
    if seen.progress("router").ready and is_known:
        if workers.desired == 0:
            return Condition("Ready", "True", "Asleep", "the next request starts a worker")
        if workers.ready and (was_ready or (not short and _routers_know_workers(seen))):
            return Condition("Ready", "True", "Serving", f"serving at {public_url(seen.model)}")
        if was and was.reason in ("Asleep", "Waking") and not problem:
            return Condition("Ready", "True", "Waking", "requests are held while a worker starts")
    waiting = _counts(seen, short) or "waiting for the routers to find the workers"
    return Condition("Ready", "False", *(problem or Problem("Starting", waiting)))


def _unloaded_adapters(seen: Observed) -> list[str]:
    wanted, unloaded = {adapter.name for adapter in seen.model.spec.adapters or ()}, set()
    for worker in (each for router in seen.routers for each in router.workers):
        if worker.state == "ready" and worker.adapters is not None:
            unloaded |= wanted.difference(worker.adapters).union(worker.pending_adapters)
    return sorted(unloaded)


def _rolled_out(seen: Observed, plan: Plan) -> Condition:
    unfinished = [part for part in _awaited(seen) if not seen.progress(part).complete]
    if not unfinished:
        if awaited := move_awaits(seen):
            message = f"moving onto the endpoint {seen.model.front.name}: waiting for {awaited}"
            return Condition("RolledOut", "False", "Moving", message)
        if unloaded := _unloaded_adapters(seen):
            message = f"not every worker has loaded {', '.join(unloaded)}"
            return Condition("RolledOut", "False", "LoadingAdapters", message)
        return Condition("RolledOut", "True", "Complete", "every pod runs the current spec")
    problem = _problem(seen, unfinished)
    reason, message = problem or Problem("RollingOut", _counts(seen, unfinished))
    surging = any(seen.progress(part).has_old_pods for part in ("worker", "prefill"))
    if reason == "Unschedulable" and surging and seen.model.spec.rollout.max_surge:
        message += " With no spare GPU, set rollout.maxSurge to 0."
    if stalled := [part for part in unfinished if seen.progress(part).stalled]:
        reason, message = "Stalled", f"new {stalled[0]} pods did not become ready: {message}"
    if plan.waiting_to_shrink:
        message += "; scaling down waits for the rollout"
    return Condition("RolledOut", "False", reason, message)


def _rollout_conditions(rolled_out: Condition, is_blocked: bool = False) -> list[Condition]:
    is_stuck = is_blocked or rolled_out.reason == "Stalled"
    holding = {RECONCILING: rolled_out.status != "True" and not is_stuck, STALLED: is_stuck}
    summaries = (
        replace(rolled_out, type=kind, status="True" if holds else "False")
        for kind, holds in holding.items()
    )
    return [rolled_out, *summaries]


def _cache_routing(seen: Observed, old: Status) -> Condition:
    was, ready = old.condition("CacheRouting"), old.condition("Ready")
    if was and not seen.all_routers_asked:
        return was
    healths = sorted((router.cache_routing for router in seen.routers), key=lambda each: each.ok)
    if not healths:
        return Condition("CacheRouting", "Unknown", "NoReport", "no router has answered")
    worst = healths[0]
    # Nothing says that a user's own engines publish events, until they have been listened to.
    if worst.ok and seen.model.spec.existing and not (ready and ready.status == "True"):
        return Condition("CacheRouting", "Unknown", "NoReport", "no engine has been checked yet")
    message = worst.message or "requests are routed by what the engines report"
    return Condition("CacheRouting", "True" if worst.ok else "False", worst.reason, message)


def _cache_room(seen: Observed) -> list[Condition]:
    """It appears with the first report, and stands while there is none."""
    found = [router.cache_room for router in seen.routers if router.cache_room]
    if not found or not seen.all_routers_asked:
        return []
    worst = min(found, key=lambda each: each.ok)
    message = worst.message or "conversations are not short of cache"
    return [Condition("CacheRoom", "True" if worst.ok else "False", worst.reason, message)]


def _credentials(seen: Observed, was: Condition | None) -> list[Condition]:
    """It appears with the first problem."""
    for found in (router.credentials for router in seen.routers):
        if found and not found.ok:
            return [Condition("Credentials", "False", found.reason, found.message)]
    if was and seen.routers and seen.all_routers_asked:
        return [Condition("Credentials", "True", "Valid", "the routers' keys are in order")]
    return []


def hit_rate(routers: Sequence[PoolStatus]) -> str | None:
    """What the engines reported, or else what was predicted, weighted by each router's tokens."""
    hits = tokens = 0.0
    for each in routers:
        rate = each.predicted_hit_rate if each.actual_hit_rate is None else each.actual_hit_rate
        if rate is not None:
            weight = max(1.0, each.prompt_tokens_per_second)
            hits, tokens = hits + rate * weight, tokens + weight
    return f"{hits / tokens:.0%}" if tokens else None


def _dated(new: Sequence[Condition], old: Status, generation: int, time: str) -> Status:
    dated = {each.type: each for each in old.conditions}
    for each in new:
        was = old.condition(each.type)
        dated[each.type] = replace(
            each,
            message=each.message[:MAX_MESSAGE_LENGTH],
            last_transition_time=was.last_transition_time
            if was and was.status == each.status
            else time,
            observed_generation=generation,
        )
    return replace(old, observed_generation=generation, conditions=tuple(dated.values()))


def _scaled(plan: Plan, part: Part) -> Scaled | None:
    return plan.scalers[part].scaled if part in plan.scalers else None


def _endpoint_conditions(seen: Observed, endpoint: Endpoint, plan: Plan) -> list[Condition]:
    """No model's trouble makes an endpoint unready."""
    names, parts = {member.name for member in endpoint.members}, _parts(seen)
    if seen.progress("router").ready:
        message = f"serving at {public_url(endpoint)}; models: {len(names)}"
        ready = Condition("Ready", "True", "Serving", message)
    else:
        problem = _problem(seen, parts) or Problem("Starting", _counts(seen, parts))
        ready = Condition("Ready", "False", *problem)
    resolved = Condition("RoutesResolved", "True", "Resolved", "every backend is on this endpoint")
    backends = {backend.model for route in endpoint.routes for backend in route.backends}
    if unknown := ", ".join(sorted(backends - names)):
        message = f"left out, since no RoutedModel on this endpoint has the name: {unknown}"
        resolved = Condition("RoutesResolved", "False", "UnknownBackend", message)
    return [ready, *_rollout_conditions(_rolled_out(seen, plan)), resolved]


def report(seen: Observed, plan: Plan, old: Status, generation: int, time: str) -> Status:
    model, gateway = seen.model, gateway_conditions(seen)
    if not gateway:
        old = replace(old, conditions=tuple(c for c in old.conditions if c.type != "Gateway"))
    routers = seen.progress("router")
    old = replace(
        old,
        url=public_url(model),
        router=Pods(routers.replicas, routers.ready),
        nats_secret_uid=model.nats_secret_uid or None,
    )
    shared = [*gateway, *_credentials(seen, old.condition("Credentials"))]
    if isinstance(model, Endpoint):
        return _dated([*_endpoint_conditions(seen, model, plan), *shared], old, generation, time)
    if model.spec.existing and not seen.all_routers_asked and old.observed_generation == generation:
        # Only the routers know of its workers.
        return old
    workers, prefill = seen.progress("worker"), seen.progress("prefill")
    conditions = [
        _ready(seen, old.condition("Ready")),
        *_rollout_conditions(_rolled_out(seen, plan)),
        _cache_routing(seen, old),
        *_cache_room(seen),
        *shared,
    ]
    selector = model.spec.existing.selector if model.spec.existing else model.selector("worker")
    prefill_pods = Pods(prefill.replicas, prefill.ready, _scaled(plan, "prefill"))
    return replace(
        _dated(conditions, old, generation, time),
        replicas=workers.replicas,
        ready_replicas=workers.ready,
        updated_replicas=workers.updated,
        selector=",".join(f"{key}={value}" for key, value in selector.items()),
        hit_rate=hit_rate(seen.routers) if seen.all_routers_asked else old.hit_rate,
        autoscaling=_scaled(plan, "worker"),
        prefill=prefill_pods if seen.workload("prefill").role else None,
    )


def report_failure(problem: Problem, old: Status, generation: int, time: str) -> Status:
    """The spec could not be put in place, or not yet."""
    ready, rolled_out = (Condition(kind, "False", *problem) for kind in ("Ready", "RolledOut"))
    summaries = _rollout_conditions(rolled_out, is_blocked=problem.reason not in UNALARMING)
    return _dated([ready, *summaries], old, generation, time)


def _scalings(status: Status) -> dict[str, Scaled | None]:
    return {
        "workers": status.autoscaling,
        "prefill workers": status.prefill.autoscaling if status.prefill else None,
    }


def events(old: Status, new: Status) -> Iterator[Event]:
    before = _scalings(old)
    for pool, scaled in _scalings(new).items():
        was = before[pool]
        if was and scaled and was.desired_replicas != scaled.desired_replicas:
            reason = "ScaledUp" if scaled.desired_replicas > was.desired_replicas else "ScaledDown"
            change = f"from {was.desired_replicas} to {scaled.desired_replicas} {pool}"
            yield Event("Normal", reason, f"{change}: {scaled.reason}")
    told = set()
    for each in new.conditions:
        previous = old.condition(each.type)
        if each.status == "Unknown" or each.type in (RECONCILING, STALLED) or each.message in told:
            continue
        told.add(each.message)
        if previous is None or previous.reason != each.reason:
            alarming = each.status == "False" and each.reason not in UNALARMING
            yield Event("Warning" if alarming else "Normal", each.reason, each.message)
