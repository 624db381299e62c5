"""RoutedModels, and their children as an API server would return them."""

import msgspec

from kvroute_operator.manifests.model import ROLE_LABEL, Model, Settings
from kvroute_operator.planning.observed import Observed, Ref
from kvroute_operator.planning.plan import make_plan
from kvroute_operator.spec import Spec

SETTINGS = Settings("kvroute:1", "nats:1")


def model(name="qwen", settings=SETTINGS, **spec):
    spec = msgspec.convert({"model": "Qwen/Qwen3-8B", **spec}, Spec)
    return Model("team", name, "0123456789", spec, settings)


def manifests(routed, live=None):
    plan = make_plan(Observed(routed, live or {}), {}, 0)
    return {Ref.of(manifest): manifest for manifest in plan.manifests}


def pod_spec(routed, part):
    return manifests(routed)["Deployment", routed.part_name(part)]["spec"]["template"]["spec"]


def containers(routed, part):
    pod = pod_spec(routed, part)
    return {each["name"]: each for each in pod["containers"] + pod.get("initContainers", [])}


def value(container, flag):
    return container["args"][container["args"].index(flag) + 1]


def env(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}


class Cluster:
    """A model's children and pods. A test changes them as controllers and kubelets would."""

    def __init__(self, **spec):
        self.spec, self.children, self.pods, self.reports, self.scalers = spec, {}, [], {}, {}
        self.reconcile()

    @property
    def seen(self):
        return Observed(model(**self.spec), self.children, self.pods, self.reports)

    def reconcile(self, now=0, **changes):
        self.spec |= changes
        self.plan = make_plan(self.seen, self.scalers, now)
        self.scalers = self.plan.scalers
        for manifest in self.plan.manifests:
            old = self.children.get(Ref.of(manifest), {"metadata": {"generation": 0}})
            changed = old.get("spec") != manifest.get("spec")
            manifest["metadata"]["generation"] = old["metadata"]["generation"] + changed
            self.children[Ref.of(manifest)] = manifest | {"status": old.get("status", {})}
        for ref in self.plan.obsolete:
            del self.children[ref]
        return self.plan

    def role(self, part="worker"):
        return self.seen.deployment(part)["spec"]["template"]["metadata"]["labels"][ROLE_LABEL]

    def roll_out(self, *parts, **status):
        """Replaces each part's pods with ready ones."""
        for part in parts:
            deployment, old = self.seen.deployment(part), self.seen.pods(part)
            count = deployment["spec"]["replicas"]
            deployment["status"] = {
                "observedGeneration": deployment["metadata"]["generation"],
                **dict.fromkeys(["replicas", "updatedReplicas", "readyReplicas"], count),
                **status,
            }
            labels = deployment["spec"]["template"]["metadata"]["labels"]
            self.pods = [pod for pod in self.pods if pod not in old] + [
                {
                    "metadata": {"name": f"{part}-{i}", "labels": labels},
                    "status": {"conditions": [{"type": "Ready", "status": "True"}]},
                }
                for i in range(count)
            ]
        return self
