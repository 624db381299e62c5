import json

from support.manual import resources


def test_the_server_accepts_every_resource_in_the_manual(kube):
    items = [
        resource | {"metadata": {"name": f"example-{number}"}}
        for number, (_, resource) in enumerate(resources())
    ]
    listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    created = kube.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", stdin=listing)
    assert len(created.stdout.splitlines()) == len(items) > 5
