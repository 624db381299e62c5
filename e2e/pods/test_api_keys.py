"""Keys for clients and for engines come from Secrets."""

import pytest

from harness.client import cached_share, chat_request, is_whole, new_chat
from harness.model import names
from harness.waiting import wait_for

pytestmark = pytest.mark.full


def test_client_keys_are_demanded_and_rotate_without_a_restart(client, namespace):
    namespace.apply("Secret", "clients", stringData={"api-key": "first-key\n"})
    namespace.apply("Secret", "engines", stringData={"api-key": "engine-key"})
    model = namespace.deploy(
        "guarded",
        router={"replicas": 1, "apiKeySecretRef": {"name": "clients"}},
        worker={"apiKeySecretRef": {"name": "engines"}},
    ).wait_until_settled()
    messages, routers = new_chat(), names(model.pods("router"))

    def ask(key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return client.send(chat_request(model, messages, 8) | {"headers": headers})[0]

    assert [ask(key)["status"] for key in (None, "wrong-key", "engine-key")] == [401] * 3
    assert is_whole(ask("first-key"), 8)

    namespace.apply("Secret", "clients", stringData={"api-key": "second-key\n"})
    wait_for(lambda: ask("second-key")["status"] == 200, "the new key to be accepted")
    assert ask("first-key")["status"] == 401
    assert cached_share(ask("second-key")) > 0.9
    (router,) = model.pods("router")
    assert names([router]) == routers
    assert router["status"]["containerStatuses"][0]["restartCount"] == 0
