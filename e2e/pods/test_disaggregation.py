"""A second pool for prefill, added to and removed from a live model."""

import re

import pytest

from harness.client import chat_request, new_chat
from harness.model import ADMIN_PORT, SLOW, names
from harness.waiting import wait_for

pytestmark = pytest.mark.full


def workers_by_role(model):
    (answer,) = model.ask_routers("/workers")
    return {entry["role"]: entry for entry in answer["workers"] if entry["state"] == "ready"}


def hand_offs(model):
    """Counts requests whose decode worker gave a first token after another's prefill."""
    (router,) = names(model.pods("router"))
    path = f"/api/v1/namespaces/{model.namespace}/pods/{router}:{ADMIN_PORT}/proxy/metrics"
    metrics = model.kubectl("get", "--raw", path).stdout
    return float(re.search(r"^kvroute_kv_transfer_seconds_count (\S+)", metrics, re.M)[1])


def test_adding_and_removing_prefill_drops_no_request(client, namespace):
    model = namespace.deploy("split", router={"replicas": 1}, worker={"args": SLOW})
    messages = new_chat(3000)
    combined = client.chat(model.wait_until_settled(), messages)

    long_prompt, short_prompt = new_chat(3000), new_chat(20)
    requests = [chat_request(model, long_prompt, 30), chat_request(model, short_prompt, 4)]
    with client.load(*requests * 2) as load:
        model.change(prefill={"replicas": 1})
        wait_for(lambda: model.deployment("prefill"), "the prefill pool")
        workers = workers_by_role(model.wait_until_settled())
        assert set(workers) == {"prefill", "decode"}

        split = client.chat(model, messages)
        assert split["text"] == combined["text"]
        assert split["worker"] == workers["decode"]["worker"]
        wait_for(lambda: hand_offs(model) >= 3, "prompts to go through the prefill pool")
        load.wait_for_more()

        model.change(prefill=None)
        wait_for(lambda: not model.deployment("prefill"), "the prefill pool to go")
        # Its pod outlives the Deployment for a moment.
        wait_for(lambda: set(workers_by_role(model)) == {"both"}, "only whole workers to serve")
        model.wait_until_settled()
        load.wait_for_more()
