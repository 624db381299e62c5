"""Records the ids that an engine gives each of the tests' requests. tests/data/README.md says how.

Usage: PYTHONPATH=tests python -P e2e/harness/record_ids.py FILE ENGINE_URL [EVENTS_ADDRESS]

vLLM is asked at its render routes. SGLang has none, so each request runs on an empty cache, and
its ids are read from the events.
"""

import json
import sys
import urllib.error
import urllib.request
from pathlib import Path

import msgspec
import zmq

from support.agent_cases import ALL_CASES

QUIET_MS = 300


def post(url, body):
    """None if the engine refuses."""
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=300) as response:
            return response.read()
    except urllib.error.HTTPError:
        return None


def rendered(url, path, body):
    reply = post(f"{url}{path}/render", body)
    return reply and json.loads(reply)["token_ids"]


def run(url, path, body, subscriber):
    while post(f"{url}/flush_cache", {}) is None:
        pass
    if (reply := post(url + path, body)) is None:
        return None
    usage, ids = json.loads(reply)["usage"], []
    length = usage.get("prompt_tokens") or usage["input_tokens"]
    while subscriber.poll(QUIET_MS if len(ids) >= length else 30_000):
        for event in msgspec.msgpack.decode(subscriber.recv_multipart()[2])[1]:
            ids = ids + event["token_ids"] if event["type"] == "BlockStored" else []
    return ids[:length]


def main(file, url, events_address=None):
    if events_address:
        subscriber = zmq.Context.instance().socket(zmq.SUB)
        subscriber.subscribe(b"")
        subscriber.connect(events_address)
        subscriber.poll(2000)
    lines = []
    for name, (path, fields) in ALL_CASES.items():
        body = {"model": "smol"} | fields
        ids = run(url, path, body, subscriber) if events_address else rendered(url, path, body)
        lines.append(json.dumps({"name": name, "ids": ids}, separators=(",", ":")) + "\n")
    Path(file).write_text("".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
