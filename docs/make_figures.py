"""Runs each `kvroute simulate` in the manual's console blocks again, and writes what it prints.

Usage: make_figures.py CONVERSATION_TRACE [HEADING...]
"""

import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference/simulated-results.md"
# A command, which may go on after a backslash, and its output up to the next or the block's end.
RUN = re.compile(r"^\$ (kvroute simulate (?:.*\\\n)*.*)\n(?:(?!\$ |```).*\n)*", re.MULTILINE)


def transcript(command: str, trace: Path) -> str:
    words = shlex.split(command.replace("\\\n", ""))
    words = [str(trace) if word == "conversation_trace.jsonl" else word for word in words]
    done = subprocess.run([sys.executable, "-m", *words], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command}\n{done.stderr}")
    lines = [line for line in done.stdout.splitlines() if not line.startswith("Times are in ms")]
    print(result := "\n".join([f"$ {command}", *lines, ""]), flush=True)
    return result


def main(trace: str, *headings: str) -> None:
    sections = re.split(r"^#+ ", PAGE.read_text(), flags=re.MULTILINE)
    chosen = [each for each in sections if not headings or each.startswith(headings)]
    commands = [command for section in chosen for command in RUN.findall(section)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outputs = pool.map(lambda command: transcript(command, Path(trace).resolve()), commands)
        results: dict[str, str] = {}
        for command, output in zip(commands, outputs, strict=True):
            results[command] = output
            PAGE.write_text(RUN.sub(lambda run: results.get(run[1], run[0]), PAGE.read_text()))


if __name__ == "__main__":
    main(*sys.argv[1:])
