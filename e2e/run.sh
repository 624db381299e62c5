#!/usr/bin/env bash
# Runs the tests on throwaway clusters: kind where Docker or Podman runs, else the local cluster.
#
#   run.sh quick                                what CI runs
#   run.sh full                                 everything
#   run.sh control-plane [PYTEST_ARGUMENT...]   e2e/control_plane, where no pod is scheduled
#   run.sh pods [PYTEST_ARGUMENT...]            e2e/pods, with the image and the chart
#   run.sh upgrades [PYTEST_ARGUMENT...]        e2e/upgrades, with the last release from git's history
#
# They use the interpreter in .venv, which `make e2e` prepares.
set -euo pipefail
# shellcheck source=e2e/cluster/common.sh
source "$(dirname "$0")/cluster/common.sh"

IMAGE=localhost/kvroute:e2e
# One stands for the next release, in tests of upgrades. The other is what the manual installs.
OTHER_NAMES=(localhost/kvroute:e2e-next localhost/kvroute:dev)
RELEASED_IMAGE=localhost/kvroute:e2e-released

local_up() { # SUITE
  if [[ $1 == control-plane ]]; then
    "$HERE/cluster.sh" up "$work/cluster" --control-plane-only
  else
    "$HERE/cluster.sh" up "$work/cluster"
    for archive in "$work"/*.tar; do "$HERE/cluster.sh" load-image "$work/cluster" "$archive"; done
    "$HERE/cluster.sh" tag-image "$work/cluster" "$IMAGE" "${OTHER_NAMES[@]}"
  fi
}
local_exec() { exec "$HERE/cluster.sh" exec "$work/cluster" "$@"; }
local_down() { "$HERE/cluster.sh" down "$work/cluster"; }

kind_up() { # SUITE
  export KUBECONFIG=$work/kubeconfig KVROUTE_E2E_CLUSTER=kind
  kind create cluster --name "kvroute-$$" --config "$ROOT/e2e/kind.yaml" --wait 5m
  if [[ $1 == control-plane ]]; then
    kubectl cordon --selector kubernetes.io/os=linux
  else
    for archive in "$work"/*.tar; do kind load image-archive --name "kvroute-$$" "$archive"; done
    "$KIND_EXPERIMENTAL_PROVIDER" exec "kvroute-$$-control-plane" \
      ctr --namespace k8s.io images tag "$IMAGE" "${OTHER_NAMES[@]}"
  fi
}
kind_exec() { exec "$@"; }
kind_down() { kind delete cluster --name "kvroute-$$" --kubeconfig "$work/kubeconfig"; }

choose_cluster() {
  local engine
  if engine=$(container_engine); then
    command -v kind >/dev/null || die "kind is missing: install it, or stop $engine"
    export KIND_EXPERIMENTAL_PROVIDER=$engine
    cluster=kind
    { command -v kubectl && command -v helm; } >/dev/null || "$HERE/setup.sh" tools
  else
    require_root "without Docker or Podman, the test cluster"
    cluster=local
  fi
}

take_down() {
  if [[ -n $tests ]]; then kill -KILL -- "-$tests" 2>/dev/null || true; fi
  [[ -z $work ]] || { "${cluster}_down" && rm -rf --one-file-system "$work"; }
  tests='' work=''
}

build_release() {
  export KVROUTE_E2E_RELEASE=$work/release
  mkdir "$KVROUTE_E2E_RELEASE"
  git archive "$(<tests/compatibility/released/commit)" | tar -x -C "$KVROUTE_E2E_RELEASE"
  "$ROOT/e2e/image.sh" "$RELEASED_IMAGE" "$work/released.tar" "$KVROUTE_E2E_RELEASE"
}

run_suite() { # SUITE PYTEST_ARGUMENT...
  local suite=$1
  shift
  work=$(mktemp -d /tmp/kvroute-e2e.XXXXXX)
  [[ $suite == control-plane ]] || "$ROOT/e2e/image.sh" "$IMAGE" "$work/image.tar"
  [[ $suite != upgrades ]] || build_release
  "${cluster}_up" "$suite"
  # In the background, so that a signal is handled at once, and in a process group of their own,
  # so that what they started ends with them.
  set -m
  "${cluster}_exec" .venv/bin/python -m pytest -o "testpaths=e2e/${suite//-/_}" --timeout 900 "$@" \
    </dev/null &
  tests=$!
  set +m
  wait "$tests"
  take_down
}

[[ ${1:-} =~ ^(quick|full|control-plane|pods|upgrades)$ ]] || usage
choose_cluster
cd "$ROOT"
tests='' work=''
trap 'trap "" INT TERM HUP; take_down' EXIT
trap 'exit 130' INT TERM HUP
case $1 in
  quick) run_suite control-plane -m "not full"; run_suite pods -m "not full" ;;
  full) run_suite control-plane; run_suite pods; run_suite upgrades ;;
  *) run_suite "$@" ;;
esac
