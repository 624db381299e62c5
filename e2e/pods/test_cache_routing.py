"""A model on a volume routes by its own tokenizer, and says so when routing is only a guess."""

import json

import pytest

from harness.chart import IMAGE
from harness.chats import assert_chats_hit_their_caches
from harness.client import chat_request, new_chat
from harness.waiting import wait_for
from kvroute_router.prompts import builtin

pytestmark = pytest.mark.full

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
NODE_FOLDER = {"path": "/var/lib/kvroute-e2e-models", "type": "DirectoryOrCreate"}


def model_files():
    """The builtin tokenizer without its whole words, which leaves pairs of letters."""
    tokenizer = json.loads(builtin.tokenizer_json())
    vocabulary = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {
        token: token_id for token, token_id in vocabulary.items() if token_id < 1000
    }
    return {
        "tokenizer.json": json.dumps(tokenizer),
        "tokenizer_config.json": json.dumps({"chat_template": TEMPLATE}),
    }


def copy_to_node(kube, files):
    metadata = {"name": "model-files", "namespace": "default"}
    container = {
        "name": "copy",
        "image": IMAGE,
        "command": ["sh", "-c", "install -D -m 644 -t /node/small /files/*"],
        "securityContext": {"runAsUser": 0},
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in ("files", "node")],
    }
    volumes = [
        {"name": "files", "configMap": {"name": "model-files"}},
        {"name": "node", "hostPath": NODE_FOLDER},
    ]
    spec = {"restartPolicy": "Never", "containers": [container], "volumes": volumes}
    kube.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": files},
        {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec},
    )
    wait_for(lambda: kube.get("Pod", **metadata)["status"]["phase"] == "Succeeded", "the copy")
    kube.delete("Pod", **metadata)


@pytest.fixture(scope="module")
def model(kube, module_namespace):
    copy_to_node(kube, model_files())
    shared = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    size, name = {"storage": "1Mi"}, module_namespace.name
    module_namespace.apply(
        "PersistentVolume", name, spec=shared | {"capacity": size, "hostPath": NODE_FOLDER}
    )
    claim = shared | {"resources": {"requests": size}, "volumeName": name}
    module_namespace.apply("PersistentVolumeClaim", "models", spec=claim)
    volume = {"claimName": "models", "path": "small"}
    return module_namespace.deploy("offline", router={"replicas": 1}, modelVolume=volume)


def test_engine_and_router_take_their_tokenizer_from_the_volume(client, model):
    words = 400
    reply = client.chat(model.wait_until_settled(), new_chat(words))
    assert reply["usage"]["prompt_tokens"] > 1.5 * words, "the builtin has a token for each word"
    assert_chats_hit_their_caches(client, model)
    model.wait_for_condition("CacheRouting", "True")


@pytest.mark.parametrize(
    ("engine_args", "router_args", "cause"),
    [
        (["--events=tcp://127.0.0.1:5990", "--replay=tcp://127.0.0.1:5991"], [], "EventsStopped"),
        ([], ["--tokenizer", "builtin"], "TokenizerMismatch"),
    ],
    ids=["no-events", "wrong-tokenizer"],
)
def test_routing_by_guess_is_named_in_the_status_and_requests_succeed(
    client, model, engine_args, router_args, cause
):
    model.change(worker={"args": [*engine_args, "--speedup", "0.2"]}, router={"args": router_args})
    model.wait_until_settled()
    with client.load(chat_request(model, new_chat(), 4)):
        model.wait_for_condition("CacheRouting", "False", naming=cause)
    model.wait_for_condition("Ready", "True")
