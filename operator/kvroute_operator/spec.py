"""A RoutedModel's spec. The CRD and its reference page are generated from these classes.

A default must never change within an API version: workers restart when the fields that differ
from their defaults do.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from kvroute_common.engines import EVENTS_PORT, REPLAY_PORT
from kvroute_operator.schema.fields import Fields, Rule, about, rules

Object = dict[str, Any]
EngineName = Literal["vllm", "sglang", "trtllm", "mocker"]
Policy = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_][-A-Za-z0-9_.:]*$")]

# These go into argument lists, where a leading dash or the kubelet's $(VAR) would not stay text.
Source = Annotated[str, Meta(pattern=r"^[A-Za-z0-9/_][A-Za-z0-9/._:@+-]*$", max_length=512)]
ModelName = Annotated[str, Meta(pattern=r"^[^-$=\x00-\x20][^$=\x00-\x1f]*$", max_length=256)]
ObjectName = Annotated[str, Meta(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]
SecretKey = Annotated[str, Meta(pattern=r"^[-._a-zA-Z0-9]+$", max_length=253)]
Arguments = Annotated[tuple[Annotated[str, Meta(max_length=8192)], ...], Meta(max_length=256)]
Count = Annotated[int, Meta(ge=0, le=10_000)]
Positive = Annotated[int, Meta(ge=1, le=100_000_000)]
Seconds = Annotated[int, Meta(ge=0, le=86_400)]
Share = Annotated[float, Meta(ge=0.01, le=1)]


class InvalidSpecError(Exception):
    """Fields that the API server accepts one by one contradict each other."""


class NameRef(Fields, frozen=True):
    name: Annotated[ObjectName, about("A Secret in the model's namespace.")]


class TokenRef(NameRef, frozen=True):
    key: Annotated[SecretKey, about("The key in the Secret.")] = "token"


class ApiKeyRef(NameRef, frozen=True):
    key: Annotated[SecretKey, about("The key in the Secret.")] = "api-key"


class Adapter(Fields, frozen=True):
    name: Annotated[ModelName, about("What clients send as `model`.")]
    path: Annotated[Source, about("A Hugging Face id, or a folder under /models.")]


class ModelVolume(Fields, frozen=True):
    claim_name: Annotated[
        ObjectName, about("A PersistentVolumeClaim that every worker and router can mount.")
    ]
    path: Annotated[
        str,
        Meta(pattern=r"^[A-Za-z0-9/._@+-]*$", max_length=512),
        about("The model's folder on the claim. The default is its root."),
        rules(Rule("!('..' in self.split('/'))", "must not leave the claim")),
    ] = ""


class CacheVolume(Fields, frozen=True):
    claim_name: Annotated[ObjectName, about("A PersistentVolumeClaim that every worker can write.")]


class Rdma(Fields, frozen=True):
    resource: Annotated[
        str, Meta(min_length=1), about("The device plugin's resource, such as `rdma/ib`.")
    ]
    count: Annotated[int, Meta(ge=1, le=1024), about("Devices per pod.")] = 1


class EnvVar(Fields, frozen=True):
    name: Annotated[str, Meta(min_length=1), about("The variable's name.")]
    value: Annotated[str | None, about("Its value.")] = None
    value_from: Annotated[Object | None, about("Its source, as in a Pod.")] = None


class Resources(Fields, frozen=True):
    requests: Annotated[dict[str, str | float] | None, about("As in a Pod.")] = None
    limits: Annotated[dict[str, str | float] | None, about("As in a Pod.")] = None


class Autoscaling(Fields, frozen=True):
    max_replicas: Annotated[int, Meta(ge=1, le=10_000), about("The most workers.")]
    min_replicas: Annotated[
        Count, about("The fewest workers. With 0, an idle model sleeps until a request comes.")
    ] = 1
    target_kv_usage: Annotated[
        Share, about("The share of a worker's KV memory that running requests should hold.")
    ] = 0.8
    target_prefill_busy: Annotated[
        Share, about("The share of its time in which a worker should have prompts to prefill.")
    ] = 0.7
    target_working_set: Annotated[
        Annotated[float, Meta(ge=0.01, le=100)],
        about("The tokens of active conversations over the cache. Above 1, some turns wait."),
    ] = 0.9
    target_queued_requests: Annotated[
        Positive, about("Waiting requests per worker above which the pool counts as full.")
    ] = 2
    target_queued_tokens: Annotated[
        Positive, about("Tokens awaiting prefill per worker above which the pool counts as full.")
    ] = 32_768
    target_active_requests: Annotated[Positive | None, about("Running requests per worker.")] = None
    target_ttft_ms: Annotated[
        Positive | None, about("Add workers while the p90 time to first token is above this.")
    ] = None
    scale_up_seconds: Annotated[Seconds, about("Load is averaged over this long.")] = 15
    scale_down_seconds: Annotated[
        Seconds, about("Workers are removed once the load has been lower for this long.")
    ] = 300
    idle_seconds: Annotated[
        Seconds, about("With `minReplicas: 0`, sleep after this long without a request.")
    ] = 900


BOUNDS = rules(
    Rule("self.minReplicas <= self.maxReplicas", "must not exceed maxReplicas", ".minReplicas")
)
POD_TEMPLATE = (
    "Merged over the generated pod template. Containers, env, ports and volumes merge by name, "
    "and mounts by path; other lists are replaced."
)


class EnginePod(Fields, frozen=True):
    """What a prefill pool may set differently from the main pool."""

    image: Annotated[
        Annotated[str, Meta(pattern=r"^\S+$")] | None,
        about("The engine's image. The default depends on `engine` and the operator's version."),
    ] = None
    args: Annotated[
        Arguments | None,
        about("More engine arguments. A flag given here replaces the operator's."),
        rules(
            Rule(
                "self.all(arg, !arg.matches('^--(host|port)(=|$)'))",
                "--host and --port are set by the operator",
            )
        ),
    ] = None
    env: Annotated[tuple[EnvVar, ...] | None, about("More variables for the engine.")] = None
    nodes: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None,
        about("Pods per worker, for a model that spans nodes. The default is 1."),
    ] = None
    gpus: Annotated[
        Annotated[int, Meta(ge=0, le=128)] | None,
        about(
            "GPUs per pod. Tensor parallelism is `gpus` * `nodes` / `dataParallel`. "
            "The default is the limit in `resources`, or what the parallelism in `args` needs, "
            "or one per rank; the mocker has none."
        ),
    ] = None
    data_parallel: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None,
        about("Data-parallel ranks per worker. The default is 1."),
    ] = None
    host_cache: Annotated[
        str | int | None,
        about(
            "Host memory per pod, such as `200Gi`, that keeps KV cache which no longer fits "
            "the GPUs. It is added to the default memory request."
        ),
    ] = None
    rdma: Annotated[
        Rdma | None, about("RDMA devices, and the right to lock memory, for traffic between pods.")
    ] = None
    resources: Annotated[
        Resources | None,
        about("The engine container's. It requests a core and 8Gi per GPU, and one core more."),
    ] = None
    engine_config: Annotated[
        Object | None, about("TensorRT-LLM only: merged over its YAML options.")
    ] = None
    pod_template: Annotated[
        Object | None, about(f"{POD_TEMPLATE} It has `engine` and the init container `sidecar`.")
    ] = None


class Worker(EnginePod, frozen=True):
    gpu_resource: Annotated[
        str, Meta(min_length=1), about("The resource name under which `gpus` are requested.")
    ] = "nvidia.com/gpu"
    api_key_secret_ref: Annotated[
        ApiKeyRef | None, about("A key that the engines demand, and sidecars and routers send.")
    ] = None
    drain_seconds: Annotated[
        Seconds, about("How long a stopping worker or router may take to finish its requests.")
    ] = 300
    startup_seconds: Annotated[
        Seconds, about("How long an engine may take to load before it is restarted.")
    ] = 1800
    cache_volume: Annotated[
        CacheVolume | None,
        about("Keeps downloaded weights and compiled kernels beyond a pod's life."),
    ] = None
    store_responses: Annotated[
        bool | None,
        about(
            "Makes vLLM or SGLang keep responses, for `previous_response_id`. "
            "Neither ever frees that memory."
        ),
    ] = None


class Prefill(EnginePod, frozen=True):
    replicas: Annotated[
        int, Meta(ge=1, le=10_000), about("Prefill workers. None run while the main pool has none.")
    ] = 1
    autoscaling: Annotated[
        Autoscaling | None, about("Scales on prefill time and queued tokens."), BOUNDS
    ] = None


class Service(Fields, frozen=True):
    type: Annotated[
        Literal["ClusterIP", "NodePort", "LoadBalancer"], about("The Service's type.")
    ] = "ClusterIP"
    port: Annotated[int, Meta(ge=1, le=65_535), about("The Service's port.")] = 8000
    annotations: Annotated[dict[str, str] | None, about("The Service's annotations.")] = None


class Router(Fields, frozen=True):
    replicas: Annotated[int, Meta(ge=1, le=100), about("Router pods.")] = 2
    policy: Annotated[
        Policy,
        about(
            "How a worker is chosen: `kv`, `overlap`, `blocks`, `least-loaded`, `round-robin`, "
            "`random`, or a plug-in in the routers' image."
        ),
    ] = "kv"
    args: Annotated[tuple[str, ...] | None, about("More flags for `kvroute router`.")] = None
    hold_seconds: Annotated[
        Seconds | None,
        about(
            "How long a request waits while there is no worker. "
            "The default is 600 with `minReplicas: 0`, and otherwise 0."
        ),
    ] = None
    shutdown_delay_seconds: Annotated[
        Seconds,
        about("How long a stopping router still accepts requests. A cloud balancer may need 120."),
    ] = 5
    resources: Annotated[
        Resources | None, about("The router container's. It requests a core and 256Mi.")
    ] = None
    service: Annotated[Service, about("The public Service.")] = field(default_factory=Service)
    api_key_secret_ref: Annotated[
        ApiKeyRef | None, about("Keys that clients must send, one a line. Reloaded on change.")
    ] = None
    tls_secret_ref: Annotated[
        NameRef | None, about("A kubernetes.io/tls Secret. The public port then serves HTTPS.")
    ] = None
    pod_template: Annotated[Object | None, about(f"{POD_TEMPLATE} It has `router`.")] = None


class Rollout(Fields, frozen=True):
    max_surge: Annotated[
        Count,
        about(
            "Extra workers during a rollout. With 0, for a cluster with no spare GPU, "
            "one worker at a time stops before its replacement starts."
        ),
    ] = 1
    deadline_seconds: Annotated[
        Annotated[int, Meta(ge=10, le=172_800)] | None,
        about(
            "A rollout with no progress for this long is reported as stalled. "
            "The default is `startupSeconds` + `drainSeconds` + 60."
        ),
    ] = None


class Nats(Fields, frozen=True):
    url: Annotated[
        str,
        Meta(pattern=r"^((nats|tls)://[^@$,\s]+,?)+$", max_length=2048),
        about("nats:// or tls:// addresses, separated by commas, without credentials."),
    ]
    user_secret_ref: Annotated[
        NameRef | None, about("A Secret with the keys `username` and `password`.")
    ] = None
    creds_secret_ref: Annotated[
        NameRef | None, about("A Secret with a credentials file under the key `nats.creds`.")
    ] = None
    ca_secret_ref: Annotated[NameRef | None, about("A Secret with the key `ca.crt`.")] = None
    tls_secret_ref: Annotated[
        NameRef | None, about("A kubernetes.io/tls Secret with a client certificate.")
    ] = None
    tls_first: Annotated[
        bool | None, about("For a server with `handshake_first`: start TLS before its greeting.")
    ] = None


Peers = tuple[Object, ...]


class AllowFrom(Fields, frozen=True):
    clients: Annotated[
        Peers | None, about("Who may reach the public port. The default is anyone, and [] no one.")
    ] = None
    engines: Annotated[
        Peers | None, about("Who may reach the engines' port beside the routers, as Prometheus.")
    ] = None


class ParentRef(Fields, frozen=True):
    name: Annotated[ObjectName, about("The Gateway's name.")]
    namespace: Annotated[ObjectName | None, about("Its namespace, if not this one.")] = None
    section_name: Annotated[ObjectName | None, about("One of its listeners.")] = None
    port: Annotated[
        Annotated[int, Meta(ge=1, le=65_535)] | None, about("The port of its listeners.")
    ] = None
    group: Annotated[str | None, about("As in an HTTPRoute.")] = None
    kind: Annotated[str | None, about("As in an HTTPRoute.")] = None


class Gateway(Fields, frozen=True):
    parent_refs: Annotated[
        tuple[ParentRef, ...], Meta(min_length=1, max_length=32), about("The HTTPRoute's Gateways.")
    ]
    hostnames: Annotated[
        Annotated[tuple[str, ...], Meta(max_length=16)] | None,
        about("The HTTPRoute's host names. The default is all of the listener's."),
    ] = None
    mode: Annotated[
        Literal["route", "picker"],
        about("`route` leads to the routers. With `picker` they choose, and the gateway sends."),
    ] = "route"
    proxy_namespaces: Annotated[
        tuple[ObjectName, ...] | None,
        about(
            "With `picker`: where the gateway's own pods run, which may then reach the picker and "
            "the engines. The default is the Gateways' namespaces."
        ),
    ] = None


class Existing(Fields, frozen=True):
    selector: Annotated[
        dict[str, str],
        Meta(min_length=1, max_length=64),
        about("The labels of the engines' pods, in this namespace."),
    ]
    port: Annotated[int, Meta(ge=1, le=65_535), about("Their HTTP port.")] = 8000
    events_port: Annotated[
        int,
        Meta(ge=0, le=65_535),
        about("Where they publish KV events; rank r is at this + r. 0 routes by history."),
    ] = EVENTS_PORT
    replay_port: Annotated[
        int, Meta(ge=0, le=65_535), about("Their replay socket, for lost events. 0 for none.")
    ] = REPLAY_PORT
    pod_template: Annotated[
        Object | None, about(f"{POD_TEMPLATE} It is for our own pod, which has `watcher`.")
    ] = None


class Spec(Fields, frozen=True):
    model: Annotated[Source, about("A Hugging Face id, or a folder in the worker.")]
    engine: Annotated[EngineName, about("The engine. `mocker` is simulated and needs no GPU.")] = (
        "vllm"
    )
    replicas: Annotated[Count, about("Workers. With `autoscaling`, the number to start with.")] = 1
    revision: Annotated[
        Source | None, about("The model's branch, tag or commit, for engines and routers.")
    ] = None
    served_model_name: Annotated[
        ModelName | None, about("What clients send as `model`. The default is `model`.")
    ] = None
    adapters: Annotated[
        tuple[Adapter, ...] | None,
        about("LoRA adapters on every worker. Once it is set, if only to `[]`, they load live."),
    ] = None
    tokenizer: Annotated[
        Source | None,
        about(
            "For engines and routers: a Hugging Face id or a folder. The default is the model's."
        ),
    ] = None
    chat_template: Annotated[
        Annotated[str, Meta(min_length=1, max_length=65_536)] | None,
        about("The text of a Jinja chat template, for engines and routers."),
    ] = None
    hf_token_secret_ref: Annotated[
        TokenRef | None, about("A Hugging Face token for a gated model, for engines and routers.")
    ] = None
    model_volume: Annotated[
        ModelVolume | None,
        about("Weights and tokenizer on a claim, mounted at /models. Nothing is downloaded."),
    ] = None
    image_pull_secrets: Annotated[tuple[NameRef, ...] | None, about("For every pod.")] = None
    worker: Annotated[Worker, about("The main pool's pods.")] = field(default_factory=Worker)
    router: Annotated[Router, about("The routers.")] = field(default_factory=Router)
    prefill: Annotated[
        Prefill | None,
        about(
            "A second pool that prefills while the main one decodes. Unset fields are `worker`'s."
        ),
    ] = None
    autoscaling: Annotated[Autoscaling | None, about("Scales the main pool."), BOUNDS] = None
    rollout: Annotated[Rollout, about("How workers are replaced.")] = field(default_factory=Rollout)
    nats: Annotated[Nats | None, about("An existing NATS, in place of the model's own.")] = None
    nats_pod_template: Annotated[
        Object | None, about(f"For the model's own NATS. {POD_TEMPLATE} It has `nats`.")
    ] = None
    network_policy: Annotated[bool, about("Whether to make NetworkPolicies.")] = True
    allow_from: Annotated[
        AllowFrom | None, about("Peers for those policies, written as in a NetworkPolicy's `from`.")
    ] = None
    endpoint: Annotated[
        ObjectName | None,
        about(
            "A ModelEndpoint in this namespace, whose routers and NATS serve the model. "
            "Of `router`, only `policy`, `holdSeconds` and `args` then count."
        ),
    ] = None
    gateway: Annotated[Gateway | None, about("Puts the model behind Gateways.")] = None
    existing: Annotated[
        Existing | None,
        about(
            "Engines that already run, in place of workers of our own. They are never changed. "
            "Of `worker`, only `apiKeySecretRef`, `drainSeconds` and the hub's `env` then count."
        ),
        rules(
            Rule(
                "self.eventsPort == 0 || self.eventsPort != self.replayPort",
                "must differ from eventsPort",
                ".replayPort",
            )
        ),
    ] = None
