#!/usr/bin/env bash
# Installs the programs that the tests run, or names the command that does.
set -euo pipefail
PATH=$PATH:/usr/sbin

missing=()
for pair in nats-server:nats-server gcc:gcc openssl:openssl chromium:chromium curl:curl \
  prometheus:prometheus promtool:prometheus jq:jq ip:iproute2; do
  command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
done
((${#missing[@]})) || exit 0

if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
  echo "Tests that need a missing program will be skipped. On Debian, run:" >&2
  echo "  sudo apt-get install --no-install-recommends ${missing[*]}" >&2
  exit 0
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
