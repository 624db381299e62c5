"""Says whether routing rests on the engines' real caches, and if not, the likeliest cause."""

from collections.abc import Iterable

from kvroute_common.status import RoutingHealth
from kvroute_router.base.names import listed
from kvroute_router.base.prompt import Diagnosis
from kvroute_router.routing.core import RoutingCore
from kvroute_router.workers.fleet import SILENT_AFTER_SECONDS
from kvroute_router.workers.worker import UNCONFIRMED_LIMIT, Worker

# A snapshot normally takes milliseconds.
UNSYNCED_GRACE_SECONDS = 10.0

_TOKENS_DIFFER: dict[Diagnosis, tuple[str, str]] = {
    "tokenizer": (
        "TokenizerMismatch",
        "The router's tokenizer gives other tokens than the engine's. Give both the same"
        " --tokenizer.",
    ),
    "template": (
        "TemplateMismatch",
        "The router's chat template renders other text than the engine's. Give both the same"
        " --chat-template.",
    ),
    "agree": (
        "TokensDiffer",
        "The router's tokens differ from the engine's for real requests, though not for plain"
        " samples. Look for tools or default chat template arguments that only the engine has.",
    ),
    "unknown": (
        "TokensDiffer",
        "The router's tokens differ from the engine's. Check that both have the same tokenizer"
        " and chat template.",
    ),
}


def tokens_differ(core: RoutingCore) -> bool:
    return not core.self_check.failing.isdisjoint(("prompt_length", "blocks_reported"))


def diagnose(
    core: RoutingCore,
    verdict: Diagnosis,
    is_bus_connected: bool,
    now: float,
    is_worked_around: bool = False,
) -> RoutingHealth:
    """The first cause that applies, since it usually explains the later ones.

    `is_worked_around` says that our tokens were given up for ordinary requests too.
    """
    failing = core.self_check.failing
    if "tokenized" in failing:
        return RoutingHealth(
            False,
            "TokenizationFailing",
            "Neither the router nor the engines can tokenize the prompts, so hits are only guessed."
            " Check --tokenizer and --chat-template; kvroute_fallbacks_total has the reason.",
        )
    known = core.fleet.workers.values()
    if duplicates := [worker for worker in known if now < worker.is_duplicate_until]:
        message = f"Several sidecars are named {_names(duplicates)}. Give each its own --worker-id."
        return RoutingHealth(False, "DuplicateWorkerId", message)
    if unlisted := core.fleet.listing and core.fleet.listing.unlisted(now):
        message = (
            f"DNS does not list the address of {listed(unlisted)}, which gets no requests."
            " Check --discover-dns, --advertise-url, and how long DNS answers are cached."
        )
        return RoutingHealth(False, "WorkerUnlisted", message)
    if len(engines := sorted({worker.engine for worker in known})) > 1:
        message = (
            f"The pool has workers of {' and '.join(engines)}. Each model's requests go only to"
            " the engine that most of its workers run. Give each engine a pool of its own."
        )
        return RoutingHealth(False, "MixedEngines", message)
    if is_worked_around:
        reason, message = _TOKENS_DIFFER[verdict]
        meanwhile = "Meanwhile the engines tokenize, or conversations are followed by a chain."
        return RoutingHealth(False, reason, f"{message} {meanwhile}")
    if tokens_differ(core):
        return RoutingHealth(False, *_TOKENS_DIFFER[verdict])
    workers = [worker for worker in known if worker.state == "ready"]
    if not is_bus_connected and any(worker.is_silent for worker in workers):
        message = "The router cannot reach NATS, and routes on what it last knew and its history."
        return RoutingHealth(False, "BusDown", message)
    # DNS lists a pod a moment before its sidecar speaks, and a moment after it has left.
    settled = [w for w in workers if not w.is_silent or now - w.listed_at > SILENT_AFTER_SECONDS]
    if health := _diagnose_workers(settled, now):
        return health
    if "cached_tokens" in failing:
        return RoutingHealth(
            False,
            "HitsMispredicted",
            "Engines report other cache hits than predicted. Check that prefix caching is on;"
            " hybrid models and caches that evict within seconds also do this.",
        )
    return RoutingHealth()


def _diagnose_workers(workers: list[Worker], now: float) -> RoutingHealth | None:
    causes = (
        (
            "SidecarSilent",
            "No heartbeat from the sidecar of {}; the engine still gets requests.",
            lambda worker: worker.is_silent,
        ),
        (
            "EventsOff",
            "No usable KV events come from {}.",
            lambda worker: not worker.info.has_events and worker.info.problem,
        ),
        (
            "EventsOff",
            "No usable KV events come from {}. They must be on in the engine, and its sidecar"
            " needs --events or --events-bind.",
            lambda worker: not worker.info.has_events,
        ),
        (
            "EventsStopped",
            "Requests reach {} but no KV events arrive. Check the engine's KV event settings,"
            " and that one of engine and sidecar binds the address while the other connects.",
            lambda worker: any(
                target.is_eventless and target.unconfirmed_prompts >= UNCONFIRMED_LIMIT
                for target in worker.targets.values()
            ),
        ),
        ("SidecarProblem", "The sidecar of {} reports a problem.", lambda w: w.info.problem),
        (
            "IndexIncomplete",
            "Some KV events of {} are lost for good, so the router's history fills in until the"
            " engine restarts or clears its cache.",
            lambda worker: not all(target.is_complete for target in worker.targets.values()),
        ),
        (
            "SnapshotsFailing",
            "The router cannot fetch a snapshot of {}, so its index may be stale.",
            lambda worker: any(
                target.copy.doubt and now - (target.synced_at or now) > UNSYNCED_GRACE_SECONDS
                for target in worker.targets.values()
            ),
        ),
    )
    for reason, message, applies in causes:
        if affected := [worker for worker in workers if applies(worker)]:
            said = "" if affected[0].is_silent else affected[0].info.problem
            text = message.format(_names(affected))
            return RoutingHealth(False, reason, f"{text[:-1]}: {said}" if said else text)
    return None


def _names(workers: Iterable[Worker]) -> str:
    return listed(worker.id for worker in workers)
