"""What the worker, router and NATS pods have in common."""

from dataclasses import dataclass, field

import msgspec

from kvroute_operator.engines import IN_POD, MODELS_DIR
from kvroute_operator.kinds import DEPLOYMENT
from kvroute_operator.manifests.model import Model, Part
from kvroute_operator.merge import container_resources, merged
from kvroute_operator.quantities import amount
from kvroute_operator.spec import Object, Resources

ROUTER_PORT = 8000
ADMIN_PORT = 9000
SIDECAR_PORT = 9100
NATS_PORT = 4222
PICKER_PORT = 9002
# Where an owner's ConfigMap is mounted, and what it holds.
CONFIG_VOLUME = "kvroute-config"
CONFIG_DIR = "/etc/kvroute/config"
MODELS_FILE = "models.json"
ADAPTERS_FILE = "adapters.json"

SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"

# What the `restricted` Pod Security level demands of a container.
UNPRIVILEGED: Object = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
# It is set per container, because engines run as root.
RESTRICTED = UNPRIVILEGED | {
    "readOnlyRootFilesystem": True,
    "runAsUser": 10001,
    "runAsGroup": 10001,
}


@dataclass
class Container:
    """A container being put together, with the volumes and pod annotations that it needs."""

    fields: Object
    env: list[Object] = field(default_factory=list)
    mounts: list[Object] = field(default_factory=list)
    volumes: list[Object] = field(default_factory=list)
    annotations: dict[str, str] = field(default_factory=dict)

    def set(self, name: str, value: str) -> None:
        self.env = merged(self.env, [{"name": name, "value": value}], "env")

    def set_from_pod(self, name: str, path: str) -> None:
        self.env.append({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})

    def set_from_label(self, name: str, label: str) -> None:
        self.set_from_pod(name, f"metadata.labels['{label}']")

    def set_from_secret(self, name: str, secret: str, key: str) -> None:
        self.env.append({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}})

    def mount(
        self, name: str, path: str, source: Object | None = None, writable: bool = False
    ) -> str:
        """An emptyDir is the default, and is always writable. Returns `path`."""
        source = source or {"emptyDir": {}}
        self.volumes.append({"name": name, **source})
        read_only = {} if writable or "emptyDir" in source else {"readOnly": True}
        self.mounts.append({"name": name, "mountPath": path, **read_only})
        return path

    def mount_secret(self, name: str, secret: str, *keys: str) -> list[str]:
        """Returns each key's path. The kubelet keeps the files current."""
        source = {"secretName": secret, "items": [{"key": key, "path": key} for key in keys]}
        folder = self.mount(name, f"/etc/kvroute/{name}", {"secret": source})
        return [f"{folder}/{key}" for key in keys]

    def mount_engine_keys(self, secret: str, key: str) -> None:
        """As files, since a variable would keep its value while engines move to a new key."""
        sources = [
            {"secret": {"name": secret, "items": [{"key": name, "path": name}], **optional}}
            for name, optional in ((key, {}), (f"{key}-previous", {"optional": True}))
        ]
        volume = {"projected": {"sources": sources}}
        folder = self.mount("engine-keys", "/etc/kvroute/engine-keys", volume)
        self.set("KVROUTE_ENGINE_API_KEY_FILE", folder)

    def mount_files(self, files: dict[str, str]) -> None:
        """Files travel in the pod's annotations: a change rolls pods, and old pods keep theirs."""
        items = []
        for name, text in files.items():
            key = f"files.kvroute.dev/{name}"
            self.annotations[key] = text
            items.append(
                {"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}
            )
        if items:
            self.mount("files", IN_POD.files_dir, {"downwardAPI": {"items": items}})

    def mount_config(self, model: Model, file: str) -> str:
        """Returns the path of a file that changes with no restart. The adapters' may be absent."""
        source = {"name": model.config_map_name, "optional": file == ADAPTERS_FILE}
        return f"{self.mount(CONFIG_VOLUME, CONFIG_DIR, {'configMap': source})}/{file}"

    def mount_model(self, model: Model) -> None:
        if token := model.spec.hf_token_secret_ref:
            self.set_from_secret("HF_TOKEN", token.name, token.key)
        if volume := model.spec.model_volume:
            claim = {"claimName": volume.claim_name, "readOnly": True}
            self.mount("models", MODELS_DIR, {"persistentVolumeClaim": claim})
            self.set("HF_HUB_OFFLINE", "1")

    def manifest(self) -> Object:
        fields = self.fields | {"env": self.env, "volumeMounts": self.mounts}
        return {key: value for key, value in fields.items() if value}


def security_context(model: Model) -> Object:
    """For a container whose image needs no particular user and writes nothing."""
    assigned = ("runAsUser", "runAsGroup") if model.settings.arbitrary_user else ()
    return {key: value for key, value in RESTRICTED.items() if key not in assigned}


def own_container(model: Model, name: str, **fields: object) -> Container:
    """A container of kvroute's own image."""
    container = Container(
        {
            "name": name,
            "image": model.settings.image,
            "imagePullPolicy": model.settings.image_pull_policy,
            "securityContext": security_context(model),
            **fields,
        }
    )
    container.mount(f"{name}-tmp", "/tmp")
    container.set("HF_HOME", "/tmp/huggingface")
    return container


def ports(**numbers: int) -> list[Object]:
    return [{"name": name, "containerPort": number} for name, number in numbers.items()]


def probe(path: str, port: str, period_seconds: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": period_seconds,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def resources(defaults: Object, given: Resources | None) -> Object:
    """A default request gives way to the user's limit, which it might otherwise exceed."""
    theirs = msgspec.to_builtins(given) if given else {}
    requests = {
        name: amount
        for name, amount in defaults.get("requests", {}).items()
        if name not in theirs.get("limits", {})
    }
    combined = merged(defaults | {"requests": requests}, theirs)
    return {key: value for key, value in combined.items() if value}


def _within_limits(container: Object, overlay: Object | None) -> Object:
    """A request gives way to a lower limit in the user's pod template, too."""
    limits = container_resources(overlay, container["name"])["limits"]
    requests = container.get("resources", {}).get("requests", {})
    over = [
        name
        for name in requests
        if name in limits and amount(requests[name]) > amount(limits[name])
    ]
    within: Object = merged(
        container, {"resources": {"requests": {name: limits[name] for name in over}}}
    )
    return within if over else container


def pod_template(
    model: Model,
    part: Part,
    main: Container,
    *sidecars: Container,
    overlay: Object | None = None,
    **spec: object,
) -> Object:
    containers = [main, *sidecars]
    volumes = {volume["name"]: volume for each in containers for volume in each.volumes}
    annotations = {key: text for each in containers for key, text in each.annotations.items()}
    annotations["kubectl.kubernetes.io/default-container"] = main.fields["name"]
    if scratch := [name for name, volume in volumes.items() if "emptyDir" in volume]:
        annotations[SAFE_TO_EVICT] = ",".join(scratch)
    secrets = [secret.name for secret in model.spec.image_pull_secrets or ()]
    secrets += model.settings.image_pull_secrets
    lists = {
        "containers": [_within_limits(main.manifest(), overlay)],
        "initContainers": [each.manifest() | {"restartPolicy": "Always"} for each in sidecars],
        "volumes": list(volumes.values()),
        "imagePullSecrets": [{"name": name} for name in dict.fromkeys(secrets)],
    }
    template = {
        "metadata": {"annotations": annotations},
        "spec": {
            "automountServiceAccountToken": False,
            # A Service named kvroute or vllm would set KVROUTE_PORT or VLLM_PORT.
            "enableServiceLinks": False,
            **{key: value for key, value in lists.items() if value},
            **spec,
        },
    }
    labelled: Object = merged(
        merged(template, overlay or {}), {"metadata": {"labels": model.labels(part)}}
    )
    return labelled


def deployment(
    model: Model, part: Part, replicas: int, template: Object, max_surge: int, **spec: object
) -> Object:
    rolling = {"maxSurge": max_surge, "maxUnavailable": 0 if max_surge else 1}
    return model.child(
        DEPLOYMENT,
        part,
        spec={
            "replicas": replicas,
            "selector": {"matchLabels": model.selector(part)},
            "strategy": {"type": "RollingUpdate", "rollingUpdate": rolling},
            "revisionHistoryLimit": 2,
            "template": template,
            **spec,
        },
    )
