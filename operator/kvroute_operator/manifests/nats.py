"""A model's own NATS server, and how sidecars and routers reach that or another."""

from kvroute_operator.engines import IN_POD
from kvroute_operator.kinds import SECRET
from kvroute_operator.manifests import pods
from kvroute_operator.manifests.model import Model
from kvroute_operator.manifests.network import OPAQUE_NATS
from kvroute_operator.spec import Object

USER = "kvroute"
MONITOR_PORT = 8222
SECRET_ANNOTATION = "kvroute.dev/nats-secret"
CONFIG = f"""\
port: {pods.NATS_PORT}
http_port: {MONITOR_PORT}
authorization {{
  user: {USER}
  password: $NATS_PASSWORD
}}
"""


def password_secret(model: Model, random_hex: str) -> Object:
    # The server parses the variable as configuration, where a leading digit starts a number.
    data = {"password": f"k{random_hex}"}
    return model.child(SECRET, "nats", model.secret_name, immutable=True, stringData=data)


def _give_password(container: pods.Container, model: Model, variable: str) -> None:
    container.set_from_secret(variable, model.secret_name, "password")
    container.annotations[SECRET_ANNOTATION] = model.nats_secret_uid


def nats_deployment(model: Model) -> Object:
    container = pods.Container(
        {
            "name": "nats",
            "image": model.settings.nats_image,
            "imagePullPolicy": model.settings.image_pull_policy,
            "command": ["nats-server", "--config", f"{IN_POD.files_dir}/nats.conf"],
            "ports": pods.ports(nats=pods.NATS_PORT, monitor=MONITOR_PORT),
            "readinessProbe": pods.probe("/healthz", "monitor", 2, failures=3),
            "livenessProbe": pods.probe("/healthz", "monitor", 10, failures=6),
            "resources": {"requests": {"cpu": "20m", "memory": "32Mi"}},
            "securityContext": pods.security_context(model),
        }
    )
    # Images keep the server in different places, the official one in its root.
    container.set("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/")
    _give_password(container, model, "NATS_PASSWORD")
    container.annotations |= OPAQUE_NATS
    container.mount_files({"nats.conf": CONFIG})
    template = pods.pod_template(
        model,
        "nats",
        container,
        overlay=model.spec.nats_pod_template,
        terminationGracePeriodSeconds=10,
    )
    # No surge: two servers at once would split the pool between them.
    return pods.deployment(model, "nats", 1, template, max_surge=0)


def connect(container: pods.Container, model: Model) -> None:
    """Gives a kvroute container the bus's address and credentials."""
    model = model.front
    nats = model.spec.nats
    if nats is None:
        container.set("KVROUTE_NATS", f"nats://{model.host('nats')}:{pods.NATS_PORT}")
        container.set("KVROUTE_NATS_USER", USER)
        _give_password(container, model, "KVROUTE_NATS_PASSWORD")
        return
    container.set("KVROUTE_NATS", nats.url)
    if nats.tls_first:
        container.set("KVROUTE_NATS_TLS_FIRST", "1")
    if user := nats.user_secret_ref:
        container.set_from_secret("KVROUTE_NATS_USER", user.name, "username")
        container.set_from_secret("KVROUTE_NATS_PASSWORD", user.name, "password")
    for volume, secret, variables in (
        ("nats-creds", nats.creds_secret_ref, {"nats.creds": "CREDS"}),
        ("nats-ca", nats.ca_secret_ref, {"ca.crt": "CA"}),
        ("nats-tls", nats.tls_secret_ref, {"tls.crt": "CERT", "tls.key": "KEY"}),
    ):
        if secret:
            paths = container.mount_secret(volume, secret.name, *variables)
            for variable, path in zip(variables.values(), paths, strict=True):
                container.set(f"KVROUTE_NATS_{variable}", path)
