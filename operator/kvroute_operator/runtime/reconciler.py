"""Carries out the plan of one model or endpoint, and writes its status."""

import logging
import secrets
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import msgspec

from kvroute_operator import kinds
from kvroute_operator.manifests.model import CONFIG_ANNOTATION, Model, Part, Settings
from kvroute_operator.manifests.nats import password_secret
from kvroute_operator.planning.drift import is_current
from kvroute_operator.planning.observed import Observed, Ref, condition, is_ending
from kvroute_operator.planning.plan import Plan, Scaler, make_plan
from kvroute_operator.planning.problems import Blocked, lacks_secret
from kvroute_operator.planning.report import Event, events, report, report_failure
from kvroute_operator.runtime.api import Api, ApiError
from kvroute_operator.runtime.owners import read_owner
from kvroute_operator.runtime.poller import Poller
from kvroute_operator.runtime.store import Key, Store, version_of
from kvroute_operator.spec import InvalidSpecError, Object
from kvroute_operator.status import Status
from kvroute_operator.workloads.live import Live

log = logging.getLogger(__name__)

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
# The hit rate moves with every request. By itself it earns a write only this often.
HIT_RATE_SECONDS = 30
# The API server's answers that trying again will not change.
REFUSALS = (400, 403, 413, 422)


@dataclass
class Memory:
    """Kept between reconciles. A new operator starts it from the status."""

    uid: str
    nats_secret_uid: str
    scalers: dict[Part, Scaler] = field(default_factory=dict)
    hit_rate_due: float = 0.0

    @classmethod
    def recall(cls, uid: str, status: Status) -> "Memory":
        scalers: dict[Part, Scaler] = {
            "worker": Scaler(status.autoscaling),
            "prefill": Scaler(status.prefill.autoscaling if status.prefill else None),
        }
        return cls(uid, status.nats_secret_uid or "", scalers)


def _is_refusal(error: ApiError) -> bool:
    # An unknown or mistyped field, as from a user's podTemplate, is answered with 500.
    is_malformed = "failed to create typed patch object" in str(error)
    return is_malformed or (error.status in REFUSALS and "is being terminated" not in str(error))


def _timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Reconciler:
    def __init__(self, api: Api, store: Store, poller: Poller, settings: Settings) -> None:
        self._api, self._store, self._poller, self._settings = api, store, poller, settings
        self._memories: dict[Key, Memory] = {}

    async def reconcile(self, key: Key) -> bool:
        """False asks for another try. It never raises: one model must not stop the others."""
        fields = {"fields": {"model": "/".join(key)}}
        live = self._store.owner(key)
        if live is None or is_ending(live):
            self._memories.pop(key, None)
            return True
        try:
            return await self._reconcile(key, live)
        except ApiError as error:
            log.warning("will try again: %s", error, extra=fields)
        except Exception:
            log.exception("cannot reconcile", extra=fields)
        return False

    async def _reconcile(self, key: Key, live: Object) -> bool:
        metadata, old = live["metadata"], msgspec.convert(live["status"], Status)
        memory = self._memories.get(key)
        if memory is None or memory.uid != metadata["uid"]:
            memory = self._memories[key] = Memory.recall(metadata["uid"], old)
        try:
            model = read_owner(self._store, key, live, self._settings, memory.nats_secret_uid)
            model, plan = await self._put_in_place(key, model, memory)
        except Blocked as blocked:
            new = report_failure(blocked.problem, old, metadata["generation"], _timestamp())
            # Some pods may have the password already, and the next operator must not roll them.
            new = msgspec.structs.replace(new, nats_secret_uid=memory.nats_secret_uid or None)
            await self._write_status(live, old, new)
            return False
        new = report(self._observe(key, model), plan, old, metadata["generation"], _timestamp())
        only_hit_rate = msgspec.structs.replace(new, hit_rate=old.hit_rate) == old
        if new != old and not (only_hit_rate and time.monotonic() < memory.hit_rate_due):
            await self._write_status(live, old, new)
            memory.hit_rate_due = time.monotonic() + HIT_RATE_SECONDS if new.hit_rate else 0
        return True

    def _live(self, key: Key, model: Model) -> Live:
        children = {
            Ref.of(live): live
            for kind in kinds.CHILDREN.values()
            for live in self._store.objects(kind, key)
            if model.owns(live)
        }
        return Live(model, children, self._store.objects(kinds.POD, key))

    def _observe(self, key: Key, model: Model) -> Observed:
        own, front = self._live(key, model), self._store.front(key)
        return Observed(
            model,
            own.children,
            own.all_pods,
            reports=self._poller.reports(key),
            mount_failures=self._poller.mount_failures.get(key, {}),
            endpoint=self._live(front, model.endpoint) if model.endpoint else None,
            unserved_kinds=self._store.unserved_kinds,
        )

    def _lacks_password(self, key: Key, seen: Observed) -> bool:
        """An endpoint's password is also needed by its models' pods."""
        name, members = seen.model.secret_name, map(self._store.owner, self._store.members(key))
        told = [condition(member, "RolledOut") for member in members if member]
        return lacks_secret(seen, name) or any(name in each.get("message", "") for each in told)

    async def _put_in_place(self, key: Key, model: Model, memory: Memory) -> tuple[Model, Plan]:
        seen, now = self._observe(key, model), time.monotonic()
        try:
            plan = make_plan(seen, memory.scalers, now)
            missing = [ref for ref in map(Ref.of, plan.manifests) if ref not in seen.children]
            strays = await self._find_strays(model, missing)
            if missing or self._lacks_password(key, seen):
                model = await self._ensure_password(model)
            if strays or model != seen.model:
                seen = replace(seen, model=model, children={**seen.children, **strays})
                plan = make_plan(seen, memory.scalers, now)
            memory.nats_secret_uid, memory.scalers = model.nats_secret_uid, plan.scalers
            await self._carry_out(key, seen, plan)
        except InvalidSpecError as error:
            raise Blocked("InvalidSpec", str(error)) from error
        except ApiError as error:
            if _is_refusal(error):
                raise Blocked("ApplyFailed", str(error)) from error
            raise
        return model, plan

    async def _find_strays(self, model: Model, refs: list[Ref]) -> dict[Ref, Object]:
        """Children that lost their label. An apply would take over anyone else's object."""
        strays = {}
        for ref in refs:
            path = kinds.CHILDREN[ref.kind].path(model.namespace, ref.name)
            if live := await self._api.unless(404, "GET", path):
                if not model.owns(live):
                    message = f"the {ref.kind} {ref.name} exists and does not belong to this model"
                    raise Blocked("NameTaken", message)
                strays[ref] = live
        return strays

    async def _ensure_password(self, model: Model) -> Model:
        """The operator cannot read Secrets, and takes a conflict to mean that this one is there."""
        if model.spec.nats or model.endpoint:
            return model
        secret = password_secret(model, secrets.token_hex(24))
        made = await self._api.unless(409, "POST", kinds.SECRET.path(model.namespace), secret)
        return replace(model, nats_secret_uid=made["metadata"]["uid"]) if made else model

    async def _carry_out(self, key: Key, seen: Observed, plan: Plan) -> None:
        namespace = seen.model.namespace
        for pod, cost in plan.deletion_costs.items():
            patch = {"metadata": {"annotations": {DELETION_COST: str(cost)}}}
            await self._api.unless(404, "PATCH", kinds.POD.path(namespace, pod), patch)
        for manifest in plan.manifests:
            ref = Ref.of(manifest)
            kind, live = kinds.CHILDREN[ref.kind], seen.children.get(ref)
            if live and is_current(live, manifest):
                continue
            if live:
                # Fails if the object has been replaced, perhaps by someone else's.
                manifest["metadata"]["uid"] = live["metadata"]["uid"]
            self._store.put(kind, await self._api.apply(kind.path(namespace, ref.name), manifest))
            log.info("applied %s %s", *ref, extra={"fields": {"model": "/".join(key)}})
        for pod, stamp in plan.config_stamps.items():
            path = kinds.POD.path(namespace, pod)
            stamped = {"metadata": {"annotations": {CONFIG_ANNOTATION: stamp}}}
            if patched := await self._api.unless(404, "PATCH", path, stamped):
                self._store.put(kinds.POD, patched)
        for ref in plan.obsolete:
            kind, live = kinds.CHILDREN[ref.kind], seen.children[ref]
            only_ours = {"preconditions": {"uid": live["metadata"]["uid"]}}
            await self._api.unless(404, "DELETE", kind.path(namespace, ref.name), only_ours)
            self._store.remove(kind, key, ref.name, version_of(live))
            log.info("deleted %s %s", *ref, extra={"fields": {"model": "/".join(key)}})

    async def _write_status(self, live: Object, old: Status, new: Status) -> None:
        if new == old:
            return
        identity = {name: live["metadata"][name] for name in ("namespace", "name", "uid")}
        kind = next(each for each in kinds.OWNERS if each.name == live["kind"])
        type_fields = {"apiVersion": kind.api_version, "kind": kind.name}
        path = kind.path(identity["namespace"], identity["name"])
        body = {**type_fields, "metadata": identity, "status": msgspec.to_builtins(new)}
        self._store.put(kind, await self._api.apply(f"{path}/status", body))
        for event in events(old, new):
            await self._post(type_fields | identity, event)

    async def _post(self, subject: Object, event: Event) -> None:
        fields = {"model": f"{subject['namespace']}/{subject['name']}"}
        log.info("%s: %s", event.reason, event.message, extra={"fields": fields})
        body = {
            "metadata": {"generateName": "kvroute-"},
            "involvedObject": subject,
            "source": {"component": "kvroute"},
            "firstTimestamp": _timestamp(),
            "lastTimestamp": _timestamp(),
            "count": 1,
            **event._asdict(),
        }
        await self._api.request("POST", kinds.EVENT.path(subject["namespace"]), body)
