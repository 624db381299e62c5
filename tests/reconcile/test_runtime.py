import asyncio

import pytest

from kvroute_operator.kinds import SERVICE
from kvroute_operator.runtime.queue import WorkQueue
from kvroute_operator.runtime.store import Key, Store
from support.processes import free_port
from support.waiting import until

KEY, OTHER = Key("team", "qwen"), Key("team", "llama")


def service(name, version):
    metadata = {"name": name, "namespace": "team", "resourceVersion": str(version)}
    return {"metadata": metadata | {"labels": {"kvroute.dev/model": "qwen"}}}


def held(store):
    return {
        each["metadata"]["name"]: int(each["metadata"]["resourceVersion"])
        for each in store.objects(SERVICE, KEY)
    }


def test_late_news_does_not_undo_a_write():
    store = Store()
    assert store.put(SERVICE, service("a", 10))
    assert not store.put(SERVICE, service("a", 9))
    assert not store.remove(SERVICE, KEY, "a", 9)
    assert held(store) == {"a": 10}


def test_a_listing_removes_what_is_gone_but_not_what_came_after_it():
    store = Store()
    for name, version in (("kept", 1), ("gone", 2), ("newer", 30)):
        store.put(SERVICE, service(name, version))
    assert store.replace(SERVICE, [service("kept", 1)], 20) == {KEY}
    assert held(store) == {"kept": 1, "newer": 30}
    assert not store.replace(SERVICE, [service("kept", 1), service("newer", 30)], 31)


@pytest.mark.parametrize("was_known", [True, False])
def test_a_stale_listing_does_not_restore_what_was_deleted(was_known):
    store = Store()
    if was_known:
        store.put(SERVICE, service("a", 5))
    store.remove(SERVICE, KEY, "a", 9)
    for _ in range(2):
        assert not store.replace(SERVICE, [service("a", 5)], 7)
    assert not store.put(SERVICE, service("a", 8))
    assert held(store) == {}
    assert store.replace(SERVICE, [service("a", 11)], 12) == {KEY}
    assert held(store) == {"a": 11}


async def test_a_model_is_never_reconciled_twice_at_once_and_failures_are_retried():
    queue, calls, finish = WorkQueue(), [], asyncio.Event()

    async def reconcile(key):
        calls.append(key)
        if key == KEY:
            await finish.wait()
        return key == KEY or calls.count(OTHER) > 1

    workers = [asyncio.create_task(queue.work(reconcile)) for _ in range(3)]
    queue.mark(KEY)
    await until(lambda: calls, "the first call")
    for key in (KEY, KEY, OTHER):
        queue.mark(key)
    await until(lambda: calls.count(OTHER) == 2, "the retry")
    assert calls.count(KEY) == 1
    finish.set()
    await until(lambda: calls.count(KEY) == 2, "the marks made meanwhile to count once")
    for worker in workers:
        worker.cancel()


NO_SERVER = """
current-context: test
contexts: [{name: test, context: {cluster: test}}]
clusters: [{name: test, cluster: {server: "http://127.0.0.1:PORT"}}]
"""


@pytest.mark.parametrize(
    ("kubeconfig", "cause"), [("{[", "no usable kubeconfig"), (NO_SERVER, "did not answer")]
)
def test_a_cluster_that_cannot_be_reached_is_a_clear_error(kubeconfig, cause, processes, tmp_path):
    (tmp_path / "config").write_text(kubeconfig.replace("PORT", str(free_port())))
    env = {"KUBECONFIG": str(tmp_path / "config"), "KUBERNETES_SERVICE_HOST": ""}
    operator = processes.kvroute("operator", env=env)
    assert operator.popen.wait(120) == 1
    assert cause in operator.log
    assert "Traceback" not in operator.log
