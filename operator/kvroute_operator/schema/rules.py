"""What the API server refuses in a RoutedModel: fields that contradict or cancel each other."""

from collections.abc import Iterator

from kvroute_operator.engines import LAUNCHERS
from kvroute_operator.schema.fields import Rule, is_set, rules

# An endpoint has this one too.
NEEDS_POLICIES = Rule(
    "!has(self.allowFrom) || self.networkPolicy",
    "would keep no one out, since networkPolicy is false",
    ".allowFrom",
)


def _whole_ranks(pool: str) -> Rule:
    """A prefill pool takes from the worker what it does not set."""

    def value(name: str, default: int) -> str:
        chosen = str(default)
        for source in dict.fromkeys(["worker", pool]):
            chosen = f"(has(self.{source}.{name}) ? self.{source}.{name} : {chosen})"
        return chosen

    divides = f"({value('gpus', 0)} * {value('nodes', 1)}) % {value('dataParallel', 1)} == 0"
    message = "times nodes must be a multiple of dataParallel"
    return Rule(f"!has(self.{pool}) || {divides}", message, f".{pool}.gpus")


def _not_beside(other: str, message: str, *paths: str) -> Iterator[Rule]:
    for path in paths:
        yield Rule(f"!has(self.{other}) || !({is_set(path)})", message, f".{path}")


SPEC_RULES = rules(
    *_not_beside(
        "existing",
        "cannot be set with existing: those pods are yours to manage",
        *("prefill", "autoscaling", "adapters", "allowFrom.engines"),
        *("worker.image", "worker.args", "worker.nodes", "worker.gpus", "worker.dataParallel"),
        *("worker.hostCache", "worker.rdma", "worker.resources", "worker.engineConfig"),
        *("worker.podTemplate", "worker.cacheVolume", "worker.storeResponses"),
    ),
    Rule(
        "!has(self.existing) || self.replicas == 1",
        "has no effect with existing; scale your own Deployment",
        ".replicas",
    ),
    *_not_beside(
        "endpoint",
        "belongs on the ModelEndpoint",
        *("nats", "gateway", "router.apiKeySecretRef", "router.tlsSecretRef", "allowFrom.clients"),
    ),
    *_not_beside(
        "modelVolume", "has no effect with modelVolume, which is read as it is", "revision"
    ),
    NEEDS_POLICIES,
    Rule(
        "!has(self.prefill) || !has(self.gateway) || self.gateway.mode != 'picker'",
        "cannot be picker with a prefill pool: a gateway makes no hand-off",
        ".gateway.mode",
    ),
    _whole_ranks("worker"),
    _whole_ranks("prefill"),
    # Removing `replicas` from a manifest resets it to 1, which must stay possible.
    Rule(
        "!has(self.autoscaling) || !has(oldSelf.autoscaling) "
        "|| self.replicas in [oldSelf.replicas, 1]",
        "has no effect under autoscaling; change autoscaling.minReplicas",
        ".replicas",
    ),
    *(rule for engine in LAUNCHERS.values() for rule in engine.rules),
)
