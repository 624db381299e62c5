"""A ModelEndpoint's spec. Its CRD and reference page are generated from these classes."""

from typing import Annotated

from msgspec import Meta, field

from kvroute_operator.schema.fields import Fields, Rule, about, rules
from kvroute_operator.spec import (
    AllowFrom,
    ApiKeyRef,
    Gateway,
    ModelName,
    ModelVolume,
    NameRef,
    Nats,
    Object,
    ObjectName,
    Router,
    Seconds,
    TokenRef,
)


class Backend(Fields, frozen=True):
    model: Annotated[ObjectName, about("A RoutedModel on this endpoint.")]
    adapter: Annotated[ModelName | None, about("One of its adapters, in place of the model.")] = (
        None
    )
    weight: Annotated[
        Annotated[int, Meta(ge=0, le=1_000_000)] | None,
        about("Its share of new conversations. With no weights, the backends are priced together."),
    ] = None


class Route(Fields, frozen=True):
    name: Annotated[ModelName, about("What clients send as `model`. `*` takes any other name.")]
    backends: Annotated[
        tuple[Backend, ...],
        Meta(min_length=1, max_length=16),
        about("The models that serve it."),
        rules(
            Rule(
                "self.all(b, has(b.weight)) || self.all(b, !has(b.weight))",
                "must all have a weight, or none",
            ),
            Rule("self.exists(b, !has(b.weight) || b.weight > 0)", "cannot all have the weight 0"),
        ),
    ]


class EndpointSpec(Fields, frozen=True):
    routes: Annotated[
        Annotated[tuple[Route, ...], Meta(max_length=1000)] | None,
        about("Aliases and canaries. Every model also answers to its own name."),
    ] = None
    router: Annotated[Router, about("The routers.")] = field(default_factory=Router)
    drain_seconds: Annotated[
        Seconds, about("How long a stopping router may take to finish its requests, held ones too.")
    ] = 900
    engine_api_key_secret_ref: Annotated[
        ApiKeyRef | None,
        about("Sent to every engine. A model's `worker.apiKeySecretRef` must be this or unset."),
    ] = None
    hf_token_secret_ref: Annotated[
        TokenRef | None, about("A Hugging Face token for the tokenizers of gated models.")
    ] = None
    model_volume: Annotated[
        ModelVolume | None,
        about("The claim with the models' tokenizers, mounted at /models. Nothing is downloaded."),
    ] = None
    image_pull_secrets: Annotated[tuple[NameRef, ...] | None, about("For every pod.")] = None
    gateway: Annotated[Gateway | None, about("Puts the endpoint behind Gateways.")] = None
    nats: Annotated[Nats | None, about("An existing NATS, in place of the endpoint's own.")] = None
    nats_pod_template: Annotated[
        Object | None, about("Merged over its own NATS's pod template, as in a RoutedModel.")
    ] = None
    network_policy: Annotated[bool, about("Whether to make NetworkPolicies.")] = True
    allow_from: Annotated[
        AllowFrom | None, about("Peers for those policies, written as in a NetworkPolicy's `from`.")
    ] = None
