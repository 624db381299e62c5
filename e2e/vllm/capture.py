"""Records tests/data/vllm-set-b from a fresh vLLM. That folder's README gives its flags.

Usage: PYTHONPATH=tests python e2e/vllm/capture.py ENGINE_URL EVENTS_ADDRESS FOLDER
"""

import base64
import json
import sys
import urllib.request
from pathlib import Path

import zmq

from support.prompt_cases import ASK, CASES, CHAT, COMPLETIONS, MESSAGES, RESPONSES, TOOL, said

BASE, ADAPTER = "smol-b", "adapter-1"
QUIET_MS = 400
LONG = [said("system", "Answer with care, and in as few words as you can. " * 12), ASK]


def variants():
    """One long prompt with things that split the cache, each sent twice."""
    changes = {
        "plain": {},
        "adapter": {"model": ADAPTER},
        "salt": {"cache_salt": "pepper"},
        "adapter-and-salt": {"model": ADAPTER, "cache_salt": "pepper"},
        "salt-named-as-adapter": {"cache_salt": ADAPTER},
        "tools": {"tools": [TOOL]},
        "persona": {"chat_template_kwargs": {"persona": "pirate"}},
    }
    for turn in ("first", "again"):
        for name, change in changes.items():
            yield f"split/{name}-{turn}", CHAT, {"messages": LONG, "max_tokens": 1} | change
    system, question = LONG[0]["content"], ASK["content"]
    yield (
        "split/responses",
        RESPONSES,
        {
            "instructions": system,
            "input": question,
            "max_output_tokens": 1,
        },
    )
    yield "split/messages", MESSAGES, {"system": system, "messages": [ASK], "max_tokens": 1}


def post(url, body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=300) as response:
        return json.load(response)


def cached_tokens(usage):
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage.get("cache_read_input_tokens")


def main(url, events_address, folder):
    subscriber = zmq.Context.instance().socket(zmq.SUB)
    subscriber.subscribe(b"")
    subscriber.bind(events_address)
    subscriber.poll(2000)
    frames, exchanges = [], []
    cases = [(name, path, body) for name, (path, body) in CASES.items()]
    for name, path, fields in (*variants(), *cases):
        body = {"model": BASE} | fields
        if path in (CHAT, COMPLETIONS):
            reply = post(url + path, body | {"return_token_ids": True})
            ids = reply["prompt_token_ids"]
        else:
            reply, ids = post(url + path, body), post(f"{url}{path}/render", body)["token_ids"]
        exchanges.append(
            {
                "name": name,
                "path": path,
                "request": body,
                "zmq_before": len(frames),
                "cached_tokens": cached_tokens(reply["usage"]),
                "usage": reply["usage"],
                "prompt_token_ids": ids,
            }
        )
        while subscriber.poll(QUIET_MS):
            encoded = [base64.b64encode(frame).decode() for frame in subscriber.recv_multipart()]
            frames.append({"frames": encoded})
    for name, rows in (("http.jsonl", exchanges), ("zmq.jsonl", frames)):
        lines = [json.dumps(row, separators=(",", ":")) + "\n" for row in rows]
        Path(folder, name).write_text("".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
