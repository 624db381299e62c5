"""A RoutedModel's status: the only state that the operator keeps on it."""

from typing import Annotated, Literal

from kvroute_operator.schema.fields import Fields, about


class Condition(Fields, frozen=True):
    type: Annotated[str, about("Such as `Ready`, `RolledOut` or `CacheRouting`.")]
    status: Annotated[Literal["True", "False", "Unknown"], about("Whether it holds.")]
    reason: Annotated[str, about("The cause, as one word.")]
    message: Annotated[str, about("The cause, in full.")]
    last_transition_time: Annotated[str, about("When `status` last changed.")] = ""
    observed_generation: Annotated[int, about("The generation that it describes.")] = 0


class Scaled(Fields, frozen=True):
    desired_replicas: Annotated[int, about("The autoscaler's last choice.")]
    reason: Annotated[str, about("Why it chose that.")]


class Pods(Fields, frozen=True):
    replicas: Annotated[int, about("Pods that exist.")]
    ready_replicas: Annotated[int, about("Pods that are ready.")]
    autoscaling: Annotated[Scaled | None, about("Set when the pool is autoscaled.")] = None


class Status(Fields, frozen=True):
    observed_generation: Annotated[int | None, about("The generation last acted on.")] = None
    replicas: Annotated[int | None, about("Workers in the main pool.")] = None
    ready_replicas: Annotated[int | None, about("Those that are ready.")] = None
    updated_replicas: Annotated[int | None, about("Those that run the current spec.")] = None
    selector: Annotated[str | None, about("Selects the main pool's pods.")] = None
    url: Annotated[str | None, about("The endpoint inside the cluster.")] = None
    hit_rate: Annotated[
        str | None, about("The share of recent prompt tokens served from cache, if known.")
    ] = None
    autoscaling: Annotated[Scaled | None, about("Set when the main pool is autoscaled.")] = None
    prefill: Annotated[Pods | None, about("The prefill pool.")] = None
    router: Annotated[Pods | None, about("The routers.")] = None
    nats_secret_uid: Annotated[
        str | None, about("Identifies the NATS password that the pods were given.")
    ] = None
    conditions: Annotated[tuple[Condition, ...], about("Its conditions.")] = ()

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == kind), None)
