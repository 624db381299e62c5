"""Writes the files in `released/`. Run it on a release's own commit, and on no other:

PYTHONPATH=tests .venv/bin/python tests/compatibility/write_released.py
"""

import base64
import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec

from kvroute_common import wire
from kvroute_router.routing.state.replicas import RouterShare
from support import surface
from support.engine_model import RankModel
from support.pool import Pool, tokens
from support.wired import Wired

HERE = Path(__file__).parent
OUT = HERE / "released"

# Every field that shapes a worker's pod.
FULL_SPEC = {
    "model": "org/model",
    "engine": "sglang",
    "servedModelName": "chat",
    "adapters": [{"name": "sql", "path": "org/sql"}],
    "tokenizer": "org/tokenizer",
    "chatTemplate": "{{ messages }}",
    "hfTokenSecretRef": {"name": "hub"},
    "modelVolume": {"claimName": "weights", "path": "m"},
    "imagePullSecrets": [{"name": "registry"}],
    "nats": {"url": "nats://nats:4222", "userSecretRef": {"name": "nats"}},
    "worker": {
        "image": "engine:1",
        "args": ["--page-size", "64"],
        "env": [{"name": "A", "value": "b"}],
        "gpus": 4,
        "dataParallel": 2,
        "resources": {"limits": {"memory": "64Gi"}},
        "podTemplate": {"spec": {"nodeSelector": {"gpu": "h100"}}},
        "gpuResource": "amd.com/gpu",
        "apiKeySecretRef": {"name": "key"},
        "drainSeconds": 60,
        "startupSeconds": 600,
    },
    "prefill": {"replicas": 2, "gpus": 2, "args": ["--page-size", "32"]},
}
KEYS = """# One key a line.
plain-key
team-key tenant=search priority=10 salt=a/b  # The search team.
"""


def save(name, value):
    """One top-level entry a line, so that a change shows in a diff."""
    lines = (f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in value.items())
    (OUT / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def text(data):
    return base64.b64encode(data).decode()


def snapshot(wired):
    def page(*place):
        return wired.core.answer_snapshot(wire.encode(wire.SnapshotRequest(0, *place)), wired.now)

    first = wire.decode_snapshot_reply(page())
    return [text(page(first.snapshot_id, number)) for number in range(first.page_count)]


def sidecar_run(page_size):
    """A sidecar's messages and checkpoint, and the engine's batches from before and after it."""
    engine = RankModel(random.Random(0), page_size=page_size, capacity=208 // page_size)
    wired = Wired(engine)
    prompts = [tokens(32) + tokens(32, seed) for seed in range(1, 7)]
    for prompt in prompts[:-1]:
        wired.feed(engine.run(prompt, salt="s" if prompt is prompts[-2] else None))
    wired.advance(1)
    saved = {
        "checkpoint": text(wired.core.checkpoint()),
        "messages": [text(wire.encode(message)) for message in wired.sent],
        "snapshot": snapshot(wired),
        "prompts": prompts,
        "cached": [wired.cached([*prompt, 0]) for prompt in prompts],
        "salted": wired.cached([*prompts[-2], 0], cache_salt="s"),
    }
    engine.log = type(engine.log)([engine.log[-1]])
    wired.feed(engine.run(prompts[-1]))
    return saved | {
        "batches": [[seq, text(payload)] for seq, payload in engine.log],
        "cached_after": [wired.cached([*prompt, 0]) for prompt in prompts],
    }


def messages():
    pool = Pool(1)
    pool.run(tokens(64), session_id="a")
    pool.lease(tokens(64, seed=1))

    shared = pool.core.share(pool.now)
    assert msgspec.msgpack.decode(shared, type=RouterShare).sessions
    load = wire.Load(1, 2, 3, 4, 5, 0.5, 6, 7, 8, 0.25)
    rank = wire.RankState(0, 1, 2, (wire.TierDigest(wire.Tier.HOST, 1, 2**64 - 1),), False, 9, load)
    beat = wire.Heartbeat(
        *("w", "http://w:8000", "sglang", (rank,), ("m",), ("sql",), "org/m", 4096, "prefill"),
        *("draining", 16, False, "a problem", 9100, 8998),
    )
    delta = wire.Delta("w", 0, 1, 2, wire.Tier.DISK, True, bytes(8), bytes(range(16)))
    page = wire.SnapshotPage(1, 2, 3, 0, 1, wire.Tier.HOST, bytes(8))
    examples = {
        "worker": [beat, delta, wire.LoadReport("w", 0, load), wire.Goodbye("w")],
        "snapshot_request": [wire.SnapshotRequest(1, 2, 3)],
        "snapshot_reply": [page, wire.SnapshotRefused("busy")],
    }
    found = {kind: [text(wire.encode(m)) for m in each] for kind, each in examples.items()}
    return found | {"share": [text(shared)]}


def main(release):
    OUT.mkdir(exist_ok=True)
    (OUT / "commit").write_bytes(subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=release))
    save("flags", surface.flags())
    save("metrics", surface.metrics(release))
    save("python", surface.python_names())
    save("schemas", surface.schemas(release))
    save("wire", {"subjects": surface.subjects(), **messages()})
    save("sidecars", {f"page-{size}": sidecar_run(size) for size in (1, 4)})
    specs = surface.example_specs(release) | {"full": FULL_SPEC}
    save("models", {n: {"spec": s, "workers": surface.workers(s)} for n, s in specs.items()})
    shutil.copyfile(release / "charts/kvroute/values.yaml", OUT / "values.yaml")
    (OUT / "keys.txt").write_text(KEYS)
    export = [sys.executable, "-m", "kvroute_bench.traces", "chat", "--limit", "12"]
    (OUT / "trace.jsonl").write_bytes(subprocess.check_output(export))
    manual = "".join(page.read_text() for page in (release / "docs").rglob("*.md"))
    plugin = re.search(r"```python\n# fewest_misses.py\n(.*?)```", manual, re.DOTALL)
    (OUT / "fewest_misses.py").write_text(plugin[1])


if __name__ == "__main__":
    main(HERE.parents[1])
