"""Requests never depend on NATS."""

import pytest

from harness import chart
from harness.client import cached_share, chat_request, new_chat
from harness.model import SLOW, is_rolled_out, names
from harness.waiting import wait_for
from kvroute_operator.manifests.pods import RESTRICTED

pytestmark = pytest.mark.full


class OwnNats:
    """A server that the operator does not manage, and so does not bring back."""

    def __init__(self, namespace):
        self.namespace = namespace
        self.url = f"nats://bus.{namespace.name}.svc:4222"
        spec = {"selector": {"app": "bus"}, "ports": [{"port": 4222}]}
        namespace.apply("Service", "bus", spec=spec)

    def set_replicas(self, replicas):
        container = {
            "name": "nats",
            "image": chart.nats_image(),
            "command": ["nats-server"],
            "securityContext": RESTRICTED,
        }
        template = {"metadata": {"labels": {"app": "bus"}}, "spec": {"containers": [container]}}
        spec = {"replicas": replicas, "selector": {"matchLabels": {"app": "bus"}}}
        self.namespace.apply("Deployment", "bus", "apps/v1", spec=spec | {"template": template})
        kube, name = self.namespace.kube, self.namespace.name
        wait_for(lambda: len(kube.list("Pod", name, "app=bus")) == replicas, "NATS's pod")


def test_a_router_that_starts_without_nats_serves_and_later_catches_up(client, namespace):
    nats = OwnNats(namespace)
    nats.set_replicas(1)
    model = namespace.deploy(
        "chat", replicas=2, router={"replicas": 1}, worker={"args": SLOW}, nats={"url": nats.url}
    )
    messages = new_chat()
    home = client.chat(model.wait_until_settled(), messages)["worker"]

    with client.load(*[chat_request(model, new_chat(20), 8)] * 2) as load:
        nats.set_replicas(0)
        routers = names(model.pods("router"))
        model.restart("router")
        model.wait_until_replaced("router", routers)
        wait_for(lambda: is_rolled_out(model.deployment("router")), "the new router")
        (new_router,) = model.router_urls()
        client.chat(model, new_chat(), new_router)
        model.wait_for_condition("CacheRouting", "False", naming="BusDown")
        load.wait_for_more()

        nats.set_replicas(1)
        (answer,) = model.wait_until_settled().ask_routers("/workers")
        assert len(answer["workers"]) == 2, "a worker is listed both by DNS and by NATS"
        model.wait_for_condition("CacheRouting", "True")

    model.wait_until_indexed(messages, home)
    assert cached_share(client.chat(model, messages)) > 0.9
