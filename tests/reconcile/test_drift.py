"""Whether a child is as the operator left it, by the fields that the server says it owns."""

import copy

from kvroute_operator.planning.drift import FIELD_MANAGER, is_current, stamped

METADATA = {"labels": {"a": "b"}, "ownerReferences": [{"uid": "u"}]}
SPEC = {"replicas": 2, "ports": [{"port": 80, "name": "http"}]}
PORT = 'k:{"port":80,"protocol":"TCP"}'
OWNED = {"f:replicas": {}, "f:ports": {PORT: {".": {}, "f:port": {}, "f:name": {}}}}


def manifest(**changes):
    return stamped({"metadata": METADATA, "spec": SPEC | changes})


def live(applied, owned):
    entry = {
        "manager": FIELD_MANAGER,
        "operation": "Apply",
        "fieldsV1": {"f:metadata": {}, "f:spec": owned},
    }
    return {"metadata": applied["metadata"] | {"managedFields": [entry]}}


def test_a_child_is_current_until_we_want_another_or_lose_a_field():
    assert is_current(live(manifest(), OWNED), manifest())
    assert not is_current(live(manifest(), OWNED), manifest(replicas=3))
    renamed = copy.deepcopy(OWNED)
    del renamed["f:ports"][PORT]["f:name"]
    assert not is_current(live(manifest(), renamed), manifest())


def test_an_empty_list_in_a_pod_template_is_not_applied_for_ever():
    wanted = manifest(hostAliases=[])
    assert is_current(live(wanted, OWNED), wanted)
