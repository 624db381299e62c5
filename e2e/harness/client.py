"""Traffic from inside the cluster, sent by the pod in client_pod.py."""

import random
import uuid
from contextlib import contextmanager
from pathlib import Path

from harness import client_pod
from harness.chart import IMAGE
from harness.kube import condition
from harness.waiting import wait_for
from kvroute_router.prompts.builtin import WORDS


def new_chat(words=400):
    """Messages that no cache holds yet."""
    return [{"role": "user", "content": " ".join(random.choices(WORDS, k=words))}]


def chat_request(model, messages, max_tokens=8, url=None):
    body = {
        "model": model.spec["model"],
        "messages": messages,
        "max_tokens": max_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return {"url": f"{url or model.url}/v1/chat/completions", "body": body}


def is_whole(reply, max_tokens):
    answered = reply["status"] == 200 and reply["finished"] and not reply["error"]
    return answered and reply["usage"]["completion_tokens"] == max_tokens


def cached_share(reply):
    usage = reply["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]


class Client:
    def __init__(self, kube):
        self.kube = kube
        container = {
            "name": "client",
            "image": IMAGE,
            "command": ["python", "-c", Path(client_pod.__file__).read_text()],
            "readinessProbe": {"tcpSocket": {"port": client_pod.PORT}, "periodSeconds": 2},
        }
        metadata = {"name": "client", "namespace": "default"}
        self.pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
        kube.apply(self.pod | {"spec": {"containers": [container]}})
        wait_for(
            lambda: condition(kube.get("Pod", **metadata), "Ready").get("status") == "True",
            "the client pod",
        )

    def call(self, path, body=None):
        return self.kube.http(self.pod, client_pod.PORT, path, body)

    def send(self, *requests):
        """Sends them all at once. One with no body is a GET."""
        return self.call("/send", {"requests": requests})

    def chat(self, model, messages, url=None, max_tokens=8):
        (reply,) = self.send(chat_request(model, messages, max_tokens, url))
        assert is_whole(reply, max_tokens), reply
        return reply

    @contextmanager
    def load(self, *requests):
        """Repeats each request in a loop of its own. None may fail or be cut short."""
        load = Load(self, f"/loads/{uuid.uuid4().hex}")
        self.call(load.path, {"requests": requests})
        try:
            yield load
        finally:
            self.call(f"{load.path}/stop", {})
        wait_for(lambda: self.call(load.path)["ended"], "the last requests to end")
        assert load.replies(), "the load sent nothing"
        load.assert_whole()


class Load:
    def __init__(self, client, path):
        self.client = client
        self.path = path

    def replies(self):
        return self.client.call(self.path)["replies"]

    def assert_whole(self):
        replies = self.replies()
        broken = [reply for reply in replies if not is_whole(reply, reply["asked"])]
        assert not broken, f"{len(broken)} of {len(replies)} requests failed: {broken[:5]}"

    def wait_for_more(self):
        """Until requests have been answered since now."""
        before = len(self.replies())
        wait_for(lambda: len(self.replies()) >= before + 3, "more replies")
        self.assert_whole()
