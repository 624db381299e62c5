"""`kvroute operator`."""

import re
from typing import get_args

import click

from kvroute_common.serving import run_until_signalled
from kvroute_operator.manifests.model import Mesh, Settings

# What `make image` builds.
DEFAULT_IMAGE = "localhost/kvroute:dev"
DEFAULT_NATS_IMAGE = "nats:2.12.8-alpine"


class ObjectName(click.ParamType[str]):
    name = "name"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", value):
            self.fail(f"{value!r} is not a Kubernetes name", param, ctx)
        return value


@click.command()
@click.option("--image", default=DEFAULT_IMAGE, help="The image for routers, sidecars and mockers.")
@click.option("--nats-image", default=DEFAULT_NATS_IMAGE, help="Any image with nats-server.")
@click.option(
    "--image-pull-policy",
    type=click.Choice(["Always", "IfNotPresent", "Never"]),
    default="IfNotPresent",
    help="For those two images.",
)
@click.option(
    "--image-pull-secret",
    type=ObjectName(),
    multiple=True,
    help="A pull Secret in each model's namespace. Repeatable.",
)
@click.option("--namespace", type=ObjectName(), help="Watch only this namespace.  [default: all]")
@click.option(
    "--admin-namespace",
    type=ObjectName(),
    multiple=True,
    help="Let this namespace's pods reach the models' admin and metrics ports. Repeatable.",
)
@click.option(
    "--arbitrary-user",
    is_flag=True,
    help="Leave the pods' user id to the cluster, as OpenShift demands. Engines lose root too.",
)
@click.option(
    "--mesh",
    type=click.Choice(get_args(Mesh)),
    default="none",
    help="The kind of service mesh that the models' pods are in.",
)
@click.option(
    "--lease-namespace",
    type=ObjectName(),
    help="Where the leader's Lease is.  [default: --namespace, or default]",
)
@click.option(
    "--lease-name",
    type=ObjectName(),
    default="kvroute-operator",
    help="Of the operators that share a Lease, one acts at a time.",
)
@click.option(
    "--resync-seconds",
    type=click.FloatRange(1, 3600),
    default=30,
    help="How often to list everything, in case a watch missed a change.",
)
@click.option("--host", default="127.0.0.1", help="The address for --port.")
@click.option("--port", type=click.IntRange(1, 65535), help="Serve /healthz on this port.")
def command(
    image: str,
    nats_image: str,
    image_pull_policy: str,
    image_pull_secret: tuple[str, ...],
    namespace: str | None,
    admin_namespace: tuple[str, ...],
    arbitrary_user: bool,
    mesh: Mesh,
    lease_namespace: str | None,
    lease_name: str,
    resync_seconds: float,
    host: str,
    port: int | None,
) -> None:
    """Reconcile RoutedModels, in the cluster or from a kubeconfig.

    \b
    Examples:
      kubectl apply -f crds && kvroute operator
      kvroute operator --namespace team-a --image registry.example.com/kvroute:0.1.0
    """
    # The Kubernetes client takes seconds to import, which --help should not wait for.
    from kvroute_operator.runtime.app import Operator, Options

    options = Options(
        Settings(
            image,
            nats_image,
            image_pull_policy,
            image_pull_secret,
            admin_namespace,
            arbitrary_user,
            mesh,
        ),
        namespace=namespace,
        lease_namespace=lease_namespace or namespace or "default",
        lease_name=lease_name,
        host=host,
        port=port,
        resync_seconds=resync_seconds,
    )
    run_until_signalled(Operator(options).run)
