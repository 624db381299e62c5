"""Names the cause when pods do not come up.

A message stays the same while its cause lasts, though the kubelet's own alternate between trying
and backing off. Otherwise a broken model would write its status for ever.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, get_args

from kvroute_operator.manifests.model import FOLLOWERS, Part
from kvroute_operator.planning.observed import Observed, condition, is_ending
from kvroute_operator.spec import Existing, Object

IMAGE_REASONS = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
POOL_NOT_RUNNING = "PoolNotRunning"


class Problem(NamedTuple):
    reason: str
    message: str


class Blocked(Exception):
    """The spec cannot be put in place until the user acts."""

    def __init__(self, reason: str, message: str) -> None:
        self.problem = Problem(reason, message)


def _configuration_problem(part: Part, message: str) -> Problem:
    about_secret = re.search(r'secret "[^"]+" not found|key \S+ in Secret|secret key', message)
    reason = "MissingSecret" if about_secret else "CannotStart"
    return Problem(reason, f"a {part} pod cannot start: {message}")


def _container_problem(part: Part, pod: str, status: Object) -> Problem | None:
    name, state = status["name"], status.get("state", {})
    waiting = state.get("waiting", {})
    if waiting.get("reason") in IMAGE_REASONS:
        message = f"cannot pull the image {status['image']} for the {part} pods' container {name}"
        return Problem("ImagePullFailed", message)
    if waiting.get("reason") in ("CreateContainerConfigError", "CreateContainerError"):
        return _configuration_problem(part, waiting.get("message", waiting["reason"]))
    ended = state.get("terminated") or status.get("lastState", {}).get("terminated")
    backing_off = waiting.get("reason") == "CrashLoopBackOff"
    if ended and not status.get("ready") and (backing_off or status["restartCount"] >= 2):
        # Its last output is left out, because an engine may print prompts as it dies.
        cause = f"{ended.get('reason', 'Error')}, exit code {ended['exitCode']}"
        logs = f"kubectl logs {pod} -c {name} --previous"
        return Problem("CrashLoop", f"the container {name} keeps crashing ({cause}); see `{logs}`")
    return None


def _pod_problems(seen: Observed, part: Part, pod: Object) -> Iterator[Problem]:
    name, status = pod["metadata"]["name"], pod["status"]
    scheduled = condition(pod, "PodScheduled")
    # A draining pod is about to free its GPUs.
    if scheduled.get("reason") == "Unschedulable" and not any(map(is_ending, seen.pods(part))):
        cause = scheduled.get("message", "").partition(" preemption:")[0]
        yield Problem("Unschedulable", f"a {part} pod cannot be scheduled: {cause}")
    if name in seen.mount_failures:
        yield _configuration_problem(part, seen.mount_failures[name])
    for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if problem := _container_problem(part, name, each):
            yield problem


def _existing_problem(seen: Observed, existing: Existing) -> Problem:
    labels = ",".join(f"{key}={value}" for key, value in existing.selector.items())
    if seen.progress("worker").replicas:
        message = f"no pod with {labels} answers /health on port {existing.port}"
        return Problem("NoEngineAnswers", f"{message}: they are loading, or cannot be reached")
    return Problem("NoPods", f"the routers have found no running pod with {labels}")


def problems(seen: Observed, part: Part) -> Iterator[Problem]:
    existing = seen.model.spec.existing
    if existing and part == "worker" and seen.routers and not seen.progress(part).ready:
        yield _existing_problem(seen, existing)
    for child in (seen.deployment(part) or {}, *seen.labelled(part)):
        failure = condition(child, "ReplicaFailure")
        if failure.get("status") == "True":
            # A quota or an admission policy. The pod's name differs on every try.
            cause = re.sub(r'^pods "[^"]*" is ', "", failure.get("message", ""))
            yield Problem("PodsRefused", f"{part} pods cannot be created: {cause}")
    for pod in sorted(seen.pods(part), key=lambda pod: pod["metadata"]["name"]):
        if not is_ending(pod):
            yield from _pod_problems(seen, part, pod)
    if part in FOLLOWERS:
        yield from problems(seen, FOLLOWERS[part])


def pool_problem(seen: Observed) -> Problem | None:
    """Why none of an endpoint's routers runs the model's pool, as with a wrong `router.args`."""
    healths = [router.cache_routing for router in seen.routers]
    if healths and all(health.reason == POOL_NOT_RUNNING for health in healths):
        return Problem(POOL_NOT_RUNNING, healths[0].message)
    return None


def waits_for_volumes(pod: Object) -> bool:
    """Whether a failed mount, which shows only in an Event, could be what holds the pod up."""
    status = pod["status"]
    containers = status.get("initContainerStatuses") or status.get("containerStatuses") or ()
    reasons = {each.get("state", {}).get("waiting", {}).get("reason") for each in containers}
    starting = bool(reasons) and reasons <= {"ContainerCreating", "PodInitializing"}
    mounts = any({"secret", "persistentVolumeClaim"} & set(each) for each in pod["spec"]["volumes"])
    return starting and mounts and not is_ending(pod)


def lacks_secret(seen: Observed, name: str) -> bool:
    found = (problem for part in get_args(Part) for problem in problems(seen, part))
    return any(each.reason == "MissingSecret" and name in each.message for each in found)
