"""What the operator makes of an API server that says no."""

import asyncio

import pytest

from kvroute_common.errors import UserError
from kvroute_operator.kinds import MODEL
from kvroute_operator.runtime import lease
from kvroute_operator.runtime.api import Api, ApiError
from kvroute_operator.runtime.poller import Poller
from kvroute_operator.runtime.reconciler import Reconciler
from kvroute_operator.runtime.store import Key, Store
from support.routed_models import SETTINGS

KEY = Key("team", "qwen")
MISSPELT = (
    "failed to create typed patch object (team/qwen-router; apps/v1, Kind=Deployment): "
    ".spec.template.spec.nodeSelecter: field not declared in schema"
)


class EmptyServer(Api):
    """Holds nothing and accepts every write, but those to `path_end`, until `errors` run out."""

    def __init__(self, path_end, *errors):
        self.path_end, self.errors, self.statuses = path_end, list(errors), []

    async def request(self, method, path, body=None, media_type="", **query):
        if method == "GET":
            raise ApiError(404, "not found")
        if path.endswith(self.path_end) and self.errors:
            raise self.errors.pop(0)
        if path.endswith("/status"):
            self.statuses.append(body["status"])
        added = {"resourceVersion": "2", "generation": 1, "uid": f"uid-of-{body.get('kind')}"}
        return body | {"metadata": added | body["metadata"]}


async def statuses_after(error, **spec):
    """Reconciles a new model whose routers' Deployment meets `error`."""
    api, store = EmptyServer("/deployments/qwen-router", error), Store()
    metadata = {"namespace": "team", "name": "qwen", "uid": "u", "generation": 1}
    spec = {"model": "m", **spec}
    store.put(MODEL, {"metadata": metadata | {"resourceVersion": "1"}, "spec": spec})
    reconciler = Reconciler(api, store, Poller(api, store, lambda key: None), SETTINGS)
    assert not await reconciler.reconcile(KEY)
    return api.statuses


@pytest.mark.parametrize("error", [ApiError(422, "invalid value"), ApiError(500, MISSPELT)])
async def test_a_refused_child_is_named_in_the_status(error):
    (status,) = await statuses_after(error)
    ready = status["conditions"][0]
    assert (ready["reason"], ready["message"]) == ("ApplyFailed", str(error))


async def test_a_spec_that_contradicts_itself_is_named_in_the_status():
    (status,) = await statuses_after(None, worker={"gpus": 2, "args": ["-tp", "4"]})
    holding = {
        each["type"]: each["reason"] for each in status["conditions"] if each["status"] == "True"
    }
    assert holding == {"Stalled": "InvalidSpec"}
    assert "has 2 GPUs, but its parallelism needs 4" in status["conditions"][0]["message"]


async def test_a_refusal_keeps_the_password_that_the_workers_were_given():
    """Otherwise the next operator would roll them."""
    (status,) = await statuses_after(ApiError(422, "invalid value"))
    assert status["natsSecretUid"] == "uid-of-Secret"


@pytest.mark.parametrize("error", [ApiError(0, "no answer"), ApiError(500, "etcd timed out")])
async def test_an_outage_is_not_blamed_on_the_model(error):
    assert await statuses_after(error) == []


@pytest.mark.parametrize("status", [401, 403, 404])
async def test_an_operator_that_can_never_lead_says_so(status):
    api = EmptyServer("/leases", ApiError(status, "refused"))
    with pytest.raises(UserError, match="cannot claim the Lease team/leader: refused"):
        await lease.Lease(api, "team", "leader").acquire()


async def test_it_waits_out_an_outage_to_lead(monkeypatch):
    monkeypatch.setattr(lease, "RETRY_SECONDS", 0)
    api = EmptyServer("/leases", ApiError(0, "no answer"), ApiError(500, "etcd timed out"))
    claimant = lease.Lease(api, "team", "leader")
    await asyncio.wait_for(claimant.acquire(), 30)
    assert claimant.is_held()
