"""The manual's code blocks, and a shell that follows a page as a reader would.

A page's `sh` blocks run in order, in one shell, and each must succeed. A word after `sh` changes
that: `sh background` is for a terminal of its own, and `sh skip` needs what a test lacks.

A `text` block right after one shows its output, and the next block waits until that has appeared.
The lines shown must come in order, among any others. Spaces may differ, `...` stands for anything,
and in a `text varies` block so may numbers.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import yaml

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# What a reader's clone has, and the commands refer to.
CLONE = ("LICENSE", "charts", "crds", "examples")
STEP_SECONDS = 300
OUTPUT_SECONDS = 90

_FENCE = re.compile(r"^ *```(\w+) ?(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_NUMBER = r"\d+(?:[.,]\d+)*"


class Block(NamedTuple):
    where: str
    language: str
    mark: str
    text: str
    # The `text` block that comes right after it.
    output: "Block | None"


def blocks(page):
    source, found, next_start = page.read_text(), [], None
    for match in reversed(list(_FENCE.finditer(source))):
        is_adjacent = found and not source[match.end() : next_start].strip()
        output = found[0] if is_adjacent and found[0].language == "text" else None
        line = source.count("\n", 0, match.start()) + 1
        text = textwrap.dedent(match[3])
        found.insert(0, Block(f"{page.name}:{line}", match[1], match[2], text, output))
        next_start = match.start()
    return found


def resources():
    """Each RoutedModel and ModelEndpoint in the manual, and its place. Excerpts are made whole."""
    for block in (each for page in PAGES for each in blocks(page) if each.language == "yaml"):
        for found in yaml.safe_load_all(block.text):
            if not isinstance(found, dict) or "spec" not in found:
                continue
            if "kind" not in found:
                is_endpoint = "routes" in found["spec"]
                found = {
                    "apiVersion": "kvroute.dev/v1alpha1",
                    "kind": "ModelEndpoint" if is_endpoint else "RoutedModel",
                    "metadata": {"name": "excerpt"},
                    "spec": ({} if is_endpoint else {"model": "Qwen/Qwen3-8B"}) | found["spec"],
                }
            if found["kind"] in ("RoutedModel", "ModelEndpoint"):
                yield block.where, found


def is_shown(output, printed):
    def pattern(line):
        parts = [" ".join(part.split()) for part in line.split("...")]
        if output.mark == "varies":
            return ".*".join(_NUMBER.join(map(re.escape, re.split(_NUMBER, p))) for p in parts)
        return ".*".join(map(re.escape, parts))

    remaining = (" ".join(line.split()) for line in printed.splitlines())
    wanted = [pattern(line) for line in output.text.splitlines() if line.strip(" .")]
    return all(any(re.fullmatch(each, line) for line in remaining) for each in wanted)


def follow(page, folder, prefix=()):
    """Runs the page in the empty `folder`. `prefix` is a command that starts the shell."""
    steps = [each for each in blocks(page) if each.language == "sh" and each.mark != "skip"]
    assert steps, f"{page.name} has nothing to run"
    for name in CLONE:
        (folder / name).symlink_to(ROOT / name)
    with subprocess.Popen(
        [*prefix, "bash", "-eo", "pipefail"],
        stdin=subprocess.PIPE,
        text=True,
        cwd=folder,
        env={**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        start_new_session=True,
    ) as shell:
        try:
            printed = {s.where: _run(shell, s, folder / f".step-{n}") for n, s in enumerate(steps)}
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    wrong = [where for where, is_right in printed.items() if not is_right]
    assert not wrong, f"{', '.join(wrong)} did not print what the page shows"


def _run(shell, step, stem):
    """Whether it printed what the page shows. A step that fails ends the shell, and the test."""
    script, log, done = (stem.with_suffix(suffix) for suffix in (".sh", ".log", ".done"))
    script.write_text(step.text)
    log.touch()
    ending = "&" if step.mark == "background" else ";"
    print(f"source {script.name} </dev/null &>{log.name} {ending} : >{done.name}", file=shell.stdin)
    shell.stdin.flush()

    def comes_true(condition, seconds):
        deadline = time.monotonic() + seconds
        while not (is_true := condition()) and time.monotonic() < deadline:
            assert shell.poll() is None, f"{step.where} failed"
            time.sleep(0.05)
        return is_true

    started = time.monotonic()
    is_still_running = ending == "&" or re.search(r"&$", step.text, re.MULTILINE)
    try:
        assert comes_true(done.exists, STEP_SECONDS), f"{step.where} timed out"
        return step.output is None or comes_true(
            lambda: is_shown(step.output, log.read_text()),
            OUTPUT_SECONDS if is_still_running else 0,
        )
    finally:
        print(f"{step.where}, {time.monotonic() - started:.0f} s\n{step.text}\n{log.read_text()}")
