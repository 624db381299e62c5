"""Operators that restart, are upgraded, lose the API server, compete and go away."""

import itertools
import signal

import pytest

from harness.model import Model, names
from harness.operators import children, wait_until_applied
from harness.waiting import wait_for

# So that a change can only have come through a watch.
NO_LISTING = "--resync-seconds=3600"


def image(model, part):
    pod = model.deployment(part)["spec"]["template"]["spec"]
    return pod.get("initContainers", pod["containers"])[0]["image"]


def test_a_restart_writes_nothing_and_an_upgrade_keeps_the_workers(kube, namespace, release):
    first = release.start("--image=kvroute:old")
    model = wait_until_applied(Model(kube, namespace, "kept", {}))
    model.scale(4)
    model.change(router={"policy": "random"})
    wait_for(lambda: len(model.pods("worker")) == 4, "four workers")
    first.wait_until_quiet(model)
    first.stop()
    workers = names(model.pods("worker"))

    second = release.start("--image=kvroute:old").wait_until_leading()
    second.assert_writes_nothing(namespace, seconds=4)
    second.stop()

    release.start("--image=kvroute:new")
    wait_for(lambda: image(model, "router") == "kvroute:new", "the routers to be upgraded")
    assert names(model.pods("worker")) == workers
    assert image(model, "worker") == "kvroute:old"
    scale = model.kubectl("get", "rmodel/kept", "--subresource=scale", "--no-headers").stdout
    assert scale.split()[:3] == ["kept", "4", "4"]

    model.change(worker={"args": ["--block-size=32"]})
    wait_until_applied(model)
    assert image(model, "worker") == "kvroute:new"
    assert model.deployment("worker")["spec"]["replicas"] == 4


def test_everything_can_be_deleted_once_the_chart_is_gone(kube, namespace, release):
    release.start()
    first, _ = (wait_until_applied(Model(kube, namespace, name, {})) for name in ("one", "two"))
    account = f"--as=system:serviceaccount:{release.namespace}:kvroute-operator"
    for question, answer in (
        (f"create secrets -n {namespace}", "yes"),
        (f"get secrets -n {namespace}", "no"),
        (f"list secrets -n {namespace}", "no"),
        (f"patch routedmodels -n {namespace}", "no"),
        ("list pods -n default", "no"),
    ):
        said = kube.kubectl("auth", "can-i", account, *question.split(), check=False)
        assert said.stdout.strip() == answer, (question, said.stderr)
    release.uninstall()
    assert not kube.list("Lease", release.namespace)

    (pod,) = wait_for(lambda: names(first.pods("worker")), "a worker")
    kube.delete("Pod", pod, namespace)
    wait_for(lambda: not kube.get("Pod", pod, namespace), "the pod to go")
    kube.delete("RoutedModel", "one", namespace)
    wait_for(
        lambda: not any(name.startswith("one") for _, name in children(kube, namespace)),
        "its children to go",
    )
    wait_for(lambda: len(kube.list("Secret", namespace)) == 1, "its Secret to go")
    kube.delete("Namespace", namespace)
    wait_for(lambda: not kube.get("Namespace", namespace), "the namespace to go")


def test_it_runs_from_a_kubeconfig_with_no_flags(kube, namespace, processes):
    operator = processes.kvroute("operator")
    model = wait_until_applied(Model(kube, namespace, "laptop", {}))
    model.wait_for_condition("CacheRouting", "Unknown")
    operator.popen.send_signal(signal.SIGINT)
    assert operator.popen.wait(60) == 0
    assert "Traceback" not in operator.log


@pytest.mark.full
def test_an_edit_gets_through_after_connections_go_silent(kube, namespace, release):
    operator = release.start(NO_LISTING)
    model = wait_until_applied(Model(kube, namespace, "silent", {}))
    operator.wait_until_quiet(model)
    operator.relay.silence_open_connections()
    model.scale(2)
    wait_until_applied(model)
    assert operator.health() == 200


@pytest.mark.full
def test_dead_watches_fail_liveness_while_listing_carries_on(kube, namespace, release):
    operator = release.start("--resync-seconds=2")
    model = wait_until_applied(Model(kube, namespace, "deaf", {}))
    assert operator.health() == 200
    operator.relay.mutes_watches = True
    model.scale(2)
    wait_until_applied(model)
    wait_for(lambda: operator.health() == 503, "liveness to fail")


@pytest.mark.full
@pytest.mark.parametrize("status", [401, 500])
def test_an_operator_whose_watches_are_refused_exits(kube, namespace, release, status):
    operator = release.start(NO_LISTING)
    wait_until_applied(Model(kube, namespace, "refused", {}))
    operator.relay.fail_with(status)
    wait_for(lambda: operator.has_exited, "the operator to exit")
    assert operator.process.popen.returncode == 1
    assert "Error: the watches ended" in operator.process.log


@pytest.mark.full
def test_one_of_several_operators_writes_at_a_time(kube, namespace, release):
    operators = [release.start() for _ in range(4)]
    model = Model(kube, namespace, "shared", {})
    sizes = itertools.cycle([2, 3])
    led = []

    def next_leader():
        """Keeps the model changing until another operator has written."""

        def writer():
            model.change(replicas=next(sizes))
            return [each for each in operators if each.relay.writes and each not in led]

        (leader,) = wait_for(writer, "a new leader")
        led.append(leader)
        return leader

    next_leader().stop()
    next_leader().process.kill()
    frozen = next_leader()
    frozen.process.popen.send_signal(signal.SIGSTOP)
    next_leader()
    frozen.process.popen.send_signal(signal.SIGCONT)
    wait_for(lambda: frozen.has_exited, "the deposed leader to exit")
    wait_until_applied(model)
    for earlier, later in itertools.pairwise(led):
        assert earlier.relay.writes[-1].time < later.relay.writes[0].time
