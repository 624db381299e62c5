#!/usr/bin/env bash
# Installs Claude Code and Codex into .tools/agents, and runs their tests in a network namespace
# that has only a loopback interface. So nothing that they try can leave the machine.
set -euo pipefail

claude=2.1.358
codex=0.177.3
root=$(cd "$(dirname "$0")/../.." && pwd)
folder=$root/.tools/agents
cd "$root"

if [ ! -e "$folder/installed-$claude-$codex" ]; then
  npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$folder" \
    "@anthropic-ai/claude-code@$claude" "@openai/codex@$codex"
  touch "$folder/installed-$claude-$codex"
fi
# The tokenizer is downloaded now, while there is a network.
PYTHONPATH=tests:e2e .venv/bin/python -c 'from harness import real_pool; real_pool.tiny_models("vllm")'
exec unshare --net --map-root-user \
  sh -c 'ip link set lo up && exec .venv/bin/pytest -s e2e/agents "$@"' sh "$@"
