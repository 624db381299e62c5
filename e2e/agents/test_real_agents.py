"""Run with `make e2e-agents`: Claude Code and Codex, `kvroute serve` and two real vLLMs."""

import json
import os
import socket
import subprocess

import pytest

from harness.real_pool import KEYS, MODEL, TOOLS, VLLM_ARGS, VLLM_ENV, real_engines, tiny_models
from kvroute_operator.spec import Spec, Worker
from support.prompt_cases import TOOLS_TEMPLATE

pytestmark = pytest.mark.timeout(3600)

PACKAGES = TOOLS / "agents" / "node_modules"
# No install script is run, so Claude Code stays in the package for its platform.
PROGRAMS = {"claude": "@anthropic-ai/claude-code-linux-*/claude", "codex": ".bin/codex"}
KEY = next(key for key, attributes in KEYS.items() if attributes)
QUESTIONS = ("Name a colour.", "Name another.", "Which of them is darker?")
CODEX_SETTINGS = """
model = "{model}"
model_provider = "kvroute"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.kvroute]
name = "kvroute"
base_url = "{url}/v1"
env_key = "KVROUTE_KEY"
wire_api = "responses"
"""


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("these tests must have no network but loopback: run `make e2e-agents`")
    args = (*VLLM_ARGS.split(), "--max-model-len", "65536")
    spec = Spec(
        model=f"{tiny_models('vllm')}/brief",
        served_model_name=MODEL,
        chat_template=TOOLS_TEMPLATE.read_text(),
        worker=Worker(gpus=0, args=args),
    )
    with real_engines(tmp_path_factory.mktemp("agents"), spec, VLLM_ENV) as pool:
        workers = [
            f"--worker={pool.engine_url(name)},events-bind={at.events},replay={at.replay}"
            for name, at in pool.addresses.items()
        ]
        flags = pool.router_flags()
        pool.processes.kvroute("serve", *workers, *flags).wait_for_port(flags[-1])
        pool.wait_for(
            lambda: pool.are_engines_up() and pool.admin("/status")["ready"], "vLLM", 1200
        )
        yield pool


def run(home, program, *arguments, **env):
    """With an empty home, and nothing of this machine's environment but where its programs are."""
    work = home / "work"
    work.mkdir(exist_ok=True)
    done = subprocess.run(
        [min(PACKAGES.glob(PROGRAMS[program])), *arguments],
        env={"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home), **env},
        cwd=work,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def claude_turn(pool, home, question, is_first):
    """The tokens of its prompt, and how many of them were cached."""
    (result,) = run(
        home,
        "claude",
        *("--print", question, "--output-format", "json", *([] if is_first else ["--continue"])),
        ANTHROPIC_BASE_URL=pool.url,
        ANTHROPIC_API_KEY=KEY,
        ANTHROPIC_MODEL=MODEL,
        ANTHROPIC_DEFAULT_HAIKU_MODEL=MODEL,
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        DISABLE_AUTOUPDATER="1",
    )
    assert not result["is_error"]
    usage = result["usage"]
    cached = usage["cache_read_input_tokens"]
    return usage["input_tokens"] + usage["cache_creation_input_tokens"] + cached, cached


def codex_turn(pool, home, question, is_first):
    """Likewise, but added up over the conversation so far."""
    (home / ".codex").mkdir(exist_ok=True)
    (home / ".codex" / "config.toml").write_text(CODEX_SETTINGS.format(model=MODEL, url=pool.url))
    resume = [] if is_first else ["resume", "--last"]
    arguments = ["exec", "--json", "--skip-git-repo-check", *resume, question]
    usage = run(home, "codex", *arguments, KVROUTE_KEY=KEY)[-1]["usage"]
    return usage["input_tokens"], usage["cached_input_tokens"]


@pytest.mark.parametrize("take_turn", [claude_turn, codex_turn])
def test_an_agents_turns_have_the_engines_tokens_and_hit_its_cache(pool, tmp_path, take_turn):
    before = pool.self_checks()
    turns = [take_turn(pool, tmp_path, q, not number) for number, q in enumerate(QUESTIONS)]
    counts = {key: count - before[key] for key, count in pool.self_checks().items()}
    print(f"\n{take_turn.__name__}: prompt and cached tokens {turns}; {counts}")
    first_prompt = turns[0][0]
    assert first_prompt > 4000
    assert all(cached > 0.95 * first_prompt for _, cached in turns[1:])
    for check in ("prompt_length", "cached_tokens", "blocks_reported"):
        assert counts[check, "agree"] >= len(QUESTIONS) - (check == "blocks_reported")
        assert counts[check, "disagree"] == 0
    status = pool.admin("/status")
    assert (status["matched_by"]["router"], status["cache_routing"]["ok"]) == (1, True)
