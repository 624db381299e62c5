#!/usr/bin/env bash
# Checks the GitHub workflows and the shell scripts in e2e/.
set -euo pipefail
# shellcheck source=e2e/cluster/common.sh
source "$(dirname "$0")/cluster/common.sh"

{ command -v actionlint && command -v shellcheck; } >/dev/null || "$HERE/setup.sh" tools
cd "$ROOT"
actionlint .github/workflows/*.yaml
shellcheck --external-sources e2e/*.sh e2e/cluster/*.sh
