"""What the last release wrote still opens whole, and what it offered is still there.

The files in `released/` come from that release, through `write_released.py`. A failure here is
mended in the code, never in those files.
"""

import base64
import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import yaml

from kvroute_bench.traces import load_trace
from kvroute_common import wire
from kvroute_router.requests.keys import ApiKeys
from support import surface
from support.engine_model import END_MARKER, frames
from support.wired import Wired

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("released")


def released(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def missing(old, new, path=""):
    """The paths of all in `old` that `new` lacks or changes. Lists may grow at their ends."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from missing(value, new.get(key, ...), f"{path}/{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(new) >= len(old):
        for place, value in enumerate(old):
            yield from missing(value, new[place], f"{path}/{place}")
    elif old != new:
        yield path


def narrowed(old, new, path="", both_ways=False):
    """The paths at which schema `new` refuses or changes something that `old` takes.

    With `both_ways`, also those at which `old` would refuse what `new` writes.
    """
    if new is None:
        yield f"{path} is gone"
        return
    for key in ("type", "default"):
        if key in old and list(missing(old[key], new.get(key, ...))):
            yield f"{path}: {key} changed"
    for wide, tight in [(new, old), (old, new)][: 1 + both_ways]:
        if set(wide.get("required", ())) - set(tight.get("required", ())):
            yield f"{path}: other fields are required"
        if "enum" in wide and not set(tight.get("enum", [...])) <= set(wide["enum"]):
            yield f"{path}: other values are allowed"
        for key in ("minimum", "minLength", "minItems", "maximum", "maxLength", "maxItems"):
            sign = 1 if key.startswith("min") else -1
            if key in wide and (key not in tight or sign * wide[key] > sign * tight[key]):
                yield f"{path}: {key} changed"
    for name, field in old.get("properties", {}).items():
        yield from narrowed(field, new.get("properties", {}).get(name), f"{path}/{name}", both_ways)
    if isinstance(old.get("items"), dict):
        yield from narrowed(old["items"], new.get("items"), f"{path}[]", both_ways)
    for key in ("anyOf", "prefixItems"):
        now = [*new.get(key, ()), *[None] * len(old.get(key, ()))]
        for place, part in enumerate(old.get(key, ())):
            yield from narrowed(part, now[place], f"{path}/{place}", both_ways)


def test_the_comparisons_see_a_break():
    field = {"type": "integer", "maximum": 9, "default": 1}
    old = {"properties": {"a": field, "b": {"enum": ["x"]}}}
    for broken in ({"maximum": 8}, {"minimum": 1}, {"default": 2}, {"type": "string"}):
        assert list(narrowed(old, {"properties": old["properties"] | {"a": field | broken}}))
    assert list(narrowed(old, {"properties": {"a": field}}))
    assert list(narrowed(old, old | {"required": ["c"]}))
    wider = {"properties": {"a": field, "b": {"enum": ["x", "y"]}, "c": field}}
    assert not list(narrowed(old, wider))
    assert list(narrowed(old, wider, both_ways=True))
    assert list(missing({"a": [1, 2], "b": 1}, {"a": [2, 1, 3]})) == ["/a/0", "/a/1", "/b"]


def test_flags_and_their_choices_remain():
    now = surface.flags()
    for command, flags in released("flags").items():
        for flag, takes in flags.items():
            found = now[command].get(flag)
            same = set(takes) <= set(found or ()) if isinstance(takes, list) else takes == found
            assert same, f"kvroute {command} {flag}"


def test_metrics_keep_their_types_and_labels():
    now = surface.metrics(ROOT)
    assert [n for n, old in released("metrics").items() if set(old) - set(now.get(n, ()))] == []


def test_public_python_names_keep_their_arguments():
    assert list(missing(released("python"), surface.python_names(released("python")))) == []


@pytest.mark.parametrize("name", released("schemas"))
def test_schemas_only_gain_optional_fields(name):
    old, new = released("schemas")[name], surface.schemas(ROOT)[name]
    assert list(narrowed(old, new, name, both_ways=name in surface.MESSAGES)) == []


def test_chart_values_keep_their_names():
    def names(values):
        return {k: names(v) if isinstance(v, dict) else None for k, v in values.items()}

    old, new = (
        names(yaml.safe_load((folder / "values.yaml").read_text()))
        for folder in (RELEASED, ROOT / "charts/kvroute")
    )
    assert list(missing(old, new)) == []


def test_messages_are_read_whole_and_written_alike():
    messages = released("wire")
    assert surface.subjects() == messages.pop("subjects")
    for kind, payloads in messages.items():
        for payload in map(base64.b64decode, payloads):
            again = wire.encode(msgspec.msgpack.decode(payload, type=surface.MESSAGES[kind]))
            assert list(missing(*map(msgspec.msgpack.decode, (payload, again)))) == []


def predictions(wired, run):
    return [wired.cached([*prompt, 0]) for prompt in run["prompts"]]


@pytest.mark.parametrize("run", released("sidecars").values(), ids=released("sidecars"))
def test_a_router_follows_a_released_sidecar(run):
    wired = Wired()
    wired.new_router()
    for payload in map(base64.b64decode, run["messages"]):
        wired.fleet.on_message(payload, wired.now)
    for page in map(base64.b64decode, run["snapshot"]):
        for fetch in wired.fleet.snapshots.due(wired.now):
            wired.fleet.snapshots.on_reply(fetch, page, wired.now)
    assert predictions(wired, run) == run["cached"]
    assert wired.cached([*run["prompts"][-2], 0], cache_salt="s") == run["salted"] > 0


class RecordedEngine:
    """Its replay buffer begins at the checkpoint's last batch."""

    def __init__(self, batches):
        self.batches = [(seq, base64.b64decode(payload)) for seq, payload in batches]

    def replay(self, start):
        return [[b"", *frames(*each)] for each in self.batches if each[0] >= start] + [END_MARKER]


@pytest.mark.parametrize("run", released("sidecars").values(), ids=released("sidecars"))
def test_a_sidecar_resumes_from_a_released_checkpoint(run):
    wired = Wired(RecordedEngine(run["batches"]))
    wired.new_sidecar(base64.b64decode(run["checkpoint"]))
    wired.advance(2)
    assert wired.is_complete
    assert predictions(wired, run) == run["cached_after"] != run["cached"]


@pytest.mark.parametrize("model", released("models").values(), ids=released("models"))
def test_a_released_model_keeps_its_workers(model):
    assert surface.workers(model["spec"]) == model["workers"]


def test_a_keys_file_opens():
    keys = ApiKeys((RELEASED / "keys.txt").read_bytes())
    team, plain = keys.identify("team-key"), keys.identify("plain-key")
    assert (len(keys), team.tenant, team.priority, team.salt) == (2, "search", 10, "a/b")
    assert (plain.tenant, plain.priority, plain.salt) == ("key-2b5cde01", 0, "")


def test_a_trace_opens():
    rows = [json.loads(line) for line in (RELEASED / "trace.jsonl").read_text().splitlines()]
    requests = load_trace(str(RELEASED / "trace.jsonl")).requests
    read = [(round(r.arrival_s * 1000), r.prompt_tokens, r.output_tokens) for r in requests]
    assert read == [(r["timestamp"], r["input_length"], r["output_length"]) for r in rows]
    assert [len(r.chunks) for r in requests] == [len(row["hash_ids"]) for row in rows]


def test_the_manuals_policy_routes_by_cache(tmp_path, monkeypatch):
    info = tmp_path / "fewest_misses-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: fewest-misses\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[kvroute.policies]\nfewest-misses = fewest_misses:FewestMisses\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{RELEASED}", prepend=":")
    command = "simulate chat --limit 200 --policy least-loaded,fewest-misses --json"
    run = subprocess.run(
        [sys.executable, "-B", "-m", "kvroute", *command.split()], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    blind, ours = (each["hit_rate"] for each in json.loads(run.stdout).values())
    assert ours > 1.5 * blind
