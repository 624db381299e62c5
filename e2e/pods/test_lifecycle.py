"""Changing, damaging and deleting a model."""

import pytest

from harness import chart
from harness.chats import assert_chats_hit_their_caches
from harness.client import chat_request, new_chat
from harness.model import names
from harness.namespace import Namespace
from harness.waiting import wait_for

pytestmark = pytest.mark.full

CHILD_KINDS = "all,secret,networkpolicy,poddisruptionbudget"


@pytest.fixture(scope="module")
def shared_model(module_namespace):
    return module_namespace.deploy("chat", router={"replicas": 1})


@pytest.fixture
def model(shared_model):
    return shared_model.wait_until_settled()


def test_kubectl_scale_adds_a_worker_that_takes_chats(client, model):
    model.scale(2)
    workers = names(model.wait_until_settled().pods("worker"))
    assert len(workers) == 2
    assert assert_chats_hit_their_caches(client, model, chats=20) == workers


def test_a_change_to_the_routers_leaves_the_workers_running(model):
    workers, routers = names(model.pods("worker")), names(model.pods("router"))
    model.change(router={"resources": {"limits": {"memory": "1Gi"}}})
    model.wait_until_replaced("router", routers)
    (router,) = model.wait_until_settled().pods("router")
    assert router["spec"]["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}
    assert names(model.pods("worker")) == workers


def test_deleted_children_come_back(kube, client, model):
    model.kubectl("delete", "service/chat", "deployment/chat-nats")
    wait_for(lambda: model.deployment("nats"), "the Deployment to come back")
    wait_for(lambda: kube.get("Service", "chat", model.namespace), "the Service to come back")
    assert_chats_hit_their_caches(client, model.wait_until_settled())


def test_a_killed_worker_is_replaced_and_its_chat_goes_on(client, model):
    model.scale(2)
    messages = new_chat()
    home = client.chat(model.wait_until_settled(), messages)["worker"]
    model.kubectl("delete", "pod", home, "--force", "--grace-period=0")
    client.chat(model, messages)
    model.wait_until_replaced("worker", {home})
    assert client.chat(model.wait_until_settled(), messages)["worker"] != home
    assert_chats_hit_their_caches(client, model)


def test_models_of_one_name_in_two_namespaces_share_nothing(kube, client, model):
    with Namespace(kube, client) as elsewhere:
        twin = elsewhere.deploy("chat", model="example/other", router={"replicas": 1})
        twin.wait_until_settled()
        for each in (model, twin):
            assert assert_chats_hit_their_caches(client, each) <= names(each.pods("worker"))
        (reply,) = client.send(chat_request(model, new_chat(), url=twin.url))
        assert reply["status"] == 404


def test_deleting_a_model_and_the_chart_leaves_nothing(kube, namespace, restore_chart):
    def listed(kinds, *scope):
        return kube.kubectl("get", kinds, "--output=name", *scope).stdout.split()

    def wait_until_empty(name):
        def empty():
            left = listed(f"{CHILD_KINDS},role,rolebinding,lease", "-n", name)
            assert not left, left
            return True

        wait_for(empty, f"{name} to be empty")

    doomed = namespace.deploy("doomed", router={"replicas": 1}).wait_until_settled()
    assert listed(CHILD_KINDS, "-n", namespace.name)
    doomed.kubectl("delete", "rmodel/doomed")
    wait_until_empty(namespace.name)

    kube.helm("uninstall", chart.RELEASE, "-n", chart.NAMESPACE)
    wait_until_empty(chart.NAMESPACE)
    assert not [name for name in listed("clusterrole,clusterrolebinding") if "kvroute" in name]
