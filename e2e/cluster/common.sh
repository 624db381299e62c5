# shellcheck shell=bash disable=SC2034
# Paths and helpers that the scripts in this folder share.

HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
ROOT=${HERE%/*/*}
TOOLS=$ROOT/.tools/k8s
# Outside the checkout, so that every clone on a machine reuses the same image layers.
IMAGE_STORE=${XDG_CACHE_HOME:-${HOME:-/root}/.cache}/kvroute/images
# What the Dockerfile's FROM lines name.
BASE_IMAGE=$(sed -n 's/^ARG BASE_IMAGE=//p' "$ROOT/Dockerfile")
export PATH=$TOOLS/bin:$PATH:/usr/sbin:/sbin

say() { echo "${0##*/}: $*" >&2; }
die() { say "$*"; exit 1; }
usage() { sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2; exit 2; }
require_root() { ((EUID == 0)) || die "$1 needs root"; }

# For steps that download: one dropped connection should not fail a run.
retry() {
  local attempt
  for attempt in 1 2; do
    "$@" && return
    say "attempt $attempt failed: $1"
    sleep 5
  done
  "$@"
}

# Prints docker or podman, if one of them can run containers.
container_engine() {
  local engine
  for engine in docker podman; do
    # A daemon that is down can hang. macOS has no `timeout`, but it and Debian have Perl.
    if perl -e 'alarm 20; exit !!system @ARGV' "$engine" info >/dev/null 2>&1; then
      echo "$engine"
      return
    fi
  done
  return 1
}
