"""The routers' Deployment."""

import math
import re

import msgspec

from kvroute_operator import engines
from kvroute_operator.manifests import nats, pods
from kvroute_operator.manifests.endpoint import Endpoint
from kvroute_operator.manifests.model import Model
from kvroute_operator.merge import container_env, flag_value, merged, merged_args
from kvroute_operator.quantities import amount
from kvroute_operator.spec import Object, Router, Spec

# A stopping router still accepts requests while every node learns that it has left the Service.
SHUTDOWN_DELAY_SECONDS = Router().shutdown_delay_seconds
EXIT_SECONDS = 30
WAKE_SECONDS = 600
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)")
# A user's own rollout does not wait for us, and cluster DNS can be half a minute behind it.
DNS_LAG_SECONDS = 45
# The engine's variables that say how the hub is reached. Routers fetch the tokenizer from it.
HUB_VARIABLES = {
    *("HF_ENDPOINT", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
}


def _hold_seconds(spec: Spec) -> int:
    if spec.router.hold_seconds is not None:
        return spec.router.hold_seconds
    if spec.existing:
        return DNS_LAG_SECONDS
    return WAKE_SECONDS if spec.autoscaling and spec.autoscaling.min_replicas == 0 else 0


def _drain_seconds(spec: Spec) -> int:
    """No shorter than a worker's, or a router would cut streams that their workers finish."""
    return _hold_seconds(spec) + spec.worker.drain_seconds


def _engine_env(spec: Spec) -> dict[str, Object]:
    """The variables that the user gave the engine, by name."""
    given = msgspec.to_builtins(spec.worker.env or ())
    both = (*given, *container_env(spec.worker.pod_template, "engine"))
    return {str(each.get("name")): each for each in both}


def _tokenizer(spec: Spec) -> str | None:
    """None for a model that only workers may be able to read: a folder, a bucket or a GGUF file.

    A router then tries what the workers report, and lets them tokenize if it cannot read that.
    """
    engine = engines.launcher(spec)
    if engine.is_simulated:
        return engine.tokenizer
    is_elsewhere = any(name.endswith("_USE_MODELSCOPE") for name in _engine_env(spec))
    if HUB_ID.fullmatch(engine.tokenizer) and not is_elsewhere:
        return "@".join(filter(None, [engine.tokenizer, engine.tokenizer_revision]))
    is_mounted = spec.model_volume and engine.tokenizer.startswith(engines.MODELS_DIR)
    return engine.tokenizer if spec.tokenizer or is_mounted else None


def pool_flags(model: Model) -> engines.Flags:
    """What a router is told of one model: as flags, or in an endpoint's file."""
    spec, tokenizer = model.spec, _tokenizer(model.spec)
    is_derived = not (spec.tokenizer or engines.launcher(spec).is_simulated)
    common: Object = {
        "--pool": model.pool_name,
        "--model": engines.served_name(spec),
        "--engine": engines.dialect(spec),
        "--tokenizer": tokenizer,
        # Workers may have a token, a cache or a folder of that name that routers lack.
        "--tokenizer-optional": tokenizer is not None and is_derived,
        "--chat-template": engines.template_path(spec),
        "--policy": spec.router.policy,
        "--discover-dns": f"{model.host('worker')}:{model.engine_port}",
        # Always given, so that adding a prefill pool restarts no router.
        "--discover-prefill-dns": f"{model.host('prefill')}:{engines.IN_POD.port}",
        # For workers that are not heard on the bus, as while a model moves onto an endpoint.
        "--sidecar-port": spec.existing is None and pods.SIDECAR_PORT,
        "--wake-seconds": _hold_seconds(spec),
    }
    return engines.flags(common)


def _flags(model: Model, container: pods.Container) -> engines.Flags:
    server: Object = {
        "--host": "0.0.0.0",
        "--port": pods.ROUTER_PORT,
        "--admin-port": pods.ADMIN_PORT,
        "--picker-port": model.has_picker and pods.PICKER_PORT,
        "--shutdown-delay-seconds": model.spec.router.shutdown_delay_seconds,
        "--drain-seconds": _drain_seconds(model.spec),
        # Pods that are not ours may be stopped with no drain.
        "--continue-streams": model.spec.existing is not None,
        "--log-format": "json",
    }
    if isinstance(model, Endpoint):
        return [
            ("--models", container.mount_config(model, pods.MODELS_FILE)),
            *engines.flags(server),
        ]
    # A router must become ready with no worker: to wake a model, and to roll past a broken one.
    own = {"--min-workers": 0, "--adapters-file": container.mount_config(model, pods.ADAPTERS_FILE)}
    return [*pool_flags(model), *engines.flags(own | server)]


def _container(model: Model) -> pods.Container:
    spec, router = model.spec, model.spec.router
    # Every stream passes through one thread, so a router that waits for a core slows them all.
    cpu = "100m" if engines.launcher(spec).is_simulated else "1"
    if isinstance(model, Endpoint):
        # Its models may all be simulated, on a small node, and must not shape its pods.
        cpu = "250m"
    container = pods.own_container(
        model,
        "router",
        command=["kvroute", "router"],
        ports=pods.ports(http=pods.ROUTER_PORT, admin=pods.ADMIN_PORT),
        startupProbe=pods.probe("/healthz", "admin", 1, failures=300),
        readinessProbe=pods.probe("/readyz", "admin", 2, failures=3),
        livenessProbe=pods.probe("/healthz", "admin", 10, failures=6),
        resources=pods.resources({"requests": {"cpu": cpu, "memory": "256Mi"}}, router.resources),
    )
    ours = _flags(model, container)
    if keys := router.api_key_secret_ref:
        ours.append(("--api-keys-file", *container.mount_secret("api-keys", keys.name, keys.key)))
    if tls := router.tls_secret_ref:
        certificate, private_key = container.mount_secret("tls", tls.name, "tls.crt", "tls.key")
        ours += [("--tls-cert", certificate), ("--tls-key", private_key)]
    if key := spec.worker.api_key_secret_ref:
        container.mount_engine_keys(key.name, key.key)
    container.fields["args"] = merged_args(ours, router.args)
    container.mount_files(engines.template_files(spec))
    container.mount_model(model)
    hub = [each for name, each in _engine_env(spec).items() if name.upper() in HUB_VARIABLES]
    container.env = merged(container.env, hub, "env")
    nats.connect(container, model)
    return container


def router_deployment(model: Model) -> Object:
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": model.selector("router")},
    }
    container = _container(model)
    # Read back from the flags, which `router.args` may have replaced.
    waits = ("--shutdown-delay-seconds", "--drain-seconds")
    stopping = sum(amount(flag_value(container.fields["args"], flag)) for flag in waits)
    grace_seconds = math.ceil(stopping) + EXIT_SECONDS
    template = pods.pod_template(
        model,
        "router",
        container,
        overlay=model.spec.router.pod_template,
        terminationGracePeriodSeconds=grace_seconds,
        topologySpreadConstraints=[spread],
    )
    return pods.deployment(model, "router", model.spec.router.replicas, template, max_surge=1)
