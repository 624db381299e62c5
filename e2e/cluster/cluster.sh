#!/usr/bin/env bash
# A single-node Kubernetes cluster from plain binaries: no container engine, no registry.
#
#   cluster.sh up         STATE [--control-plane-only]
#   cluster.sh down       STATE               stop and wipe; STATE/log is kept
#   cluster.sh load-image STATE ARCHIVE.tar
#   cluster.sh tag-image  STATE NAME NEW_NAME...
#   cluster.sh exec       STATE COMMAND...    in the cluster's network, with KUBECONFIG set
#
# STATE is a folder for this cluster alone. Everything runs under one PID 1 in private namespaces,
# so killing that process ends every daemon and pod and releases every mount. Needs root.
set -euo pipefail
# shellcheck source=e2e/cluster/common.sh
source "$(dirname "$0")/common.sh"

NODE=node1 NODE_IP=10.200.0.1 POD_CIDR=10.244.0.0/24 SERVICE_CIDR=10.96.0.0/16 API_IP=10.96.0.1
PAUSE_IMAGE=localhost/pause:local
# The stand-in for NATS takes the chart's name for it, so that the manual's commands work here.
NATS_IMAGE=$(sed -n 's/^  image: //p' "$ROOT/charts/kvroute/values.yaml")
START_TIMEOUT_SECONDS=300

# shellcheck source=e2e/cluster/config.sh
source "$HERE/config.sh"
# shellcheck source=e2e/cluster/isolation.sh
source "$HERE/isolation.sh"
# shellcheck source=e2e/cluster/daemons.sh
source "$HERE/daemons.sh"
# shellcheck source=e2e/cluster/images.sh
source "$HERE/images.sh"

# The start time and boot id tell a process from a later one with the same pid.
process_identity() { # PID
  echo "$1 $(sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}')" \
    "$(</proc/sys/kernel/random/boot_id)"
}

# The pid of the cluster's PID 1, as seen from outside.
init_pid() {
  local pid
  [[ -f $RUN/init ]] && read -r pid _ <"$RUN/init" || return 1
  [[ $(process_identity "$pid") == "$(<"$RUN/init")" ]] && echo "$pid"
}

require_up() { init_pid >/dev/null || die "no cluster is running in $STATE"; }
in_network() { nsenter --target "$(init_pid)" --net "$@"; }
on_node() { in_network --mount --pid --uts --ipc "$@"; }
admin_kubectl() {
  in_network kubectl --kubeconfig "$RUN/admin.kubeconfig" --cache-dir "$RUN/cache" \
    --request-timeout 10s "$@"
}

wait_for() { # WHAT COMMAND...
  local what=$1 deadline=$((SECONDS + START_TIMEOUT_SECONDS))
  shift
  until "$@" >/dev/null 2>&1; do
    [[ ! -s $RUN/exited ]] || die "$(head -1 "$RUN/exited"); see $STATE/log"
    [[ ! -f $RUN/init ]] || init_pid >/dev/null || die "the cluster stopped; see $STATE/log"
    ((SECONDS < deadline)) || die "timed out waiting for $what; see $STATE/log"
    sleep 0.5
  done
}

node_schedulable() {
  [[ $(admin_kubectl get node "$NODE" \
    -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.taints}') == True ]]
}
proxy_ready() {
  in_network curl -fsS --noproxy '*' -m 2 --cacert "$PKI/ca.crt" "https://$API_IP/readyz"
}
dns_ready() {
  in_network busybox nslookup -type=a kubernetes.default.svc.cluster.local "$NODE_IP" |
    grep -F "$API_IP"
}

cmd__enter() {
  join_cgroups
  exec unshare --net --mount --propagation private --pid --fork --kill-child --uts --ipc --cgroup \
    "$HERE/cluster.sh" _init "$STATE" "$@"
}

cmd__init() { # MODE
  [[ $$ == 1 ]] || usage
  local pid
  # /proc is still the machine's, so this is the pid seen from outside.
  read -r pid _ </proc/self/stat
  process_identity "$pid" >"$RUN/init.new"
  mv "$RUN/init.new" "$RUN/init"
  hostname "$NODE"
  make_network
  isolate_mounts
  start_control_plane
  [[ $1 != node ]] || start_node
  # Also reaps the container shims, which are re-parented to PID 1.
  wait
}

cmd_up() {
  local mode=node
  case ${1:-} in "") ;; --control-plane-only) mode=control-plane ;; *) usage ;; esac
  ! init_pid >/dev/null || die "a cluster is already running in $STATE"
  [[ $mode != node || $(stat -fc %T /sys/fs/cgroup) != cgroup2fs ]] ||
    die "the node needs cgroup v1: on cgroup v2, install Docker or Podman and kind"
  "$HERE/setup.sh" tools control-plane "$mode" 9>&-
  cmd_down
  rm -rf "$STATE/log"
  mkdir "$STATE/log"
  install -d -m 700 "$RUN"
  trap 'tail -n 10 "$STATE"/log/*.log >&2 || true; cmd_down' EXIT
  write_pki
  write_runtime_config
  write_kubelet_config
  write_network_config
  make_cgroups
  env -i PATH="$PATH" HOME="$RUN" setsid --fork "$HERE/cluster.sh" _enter "$STATE" "$mode" \
    </dev/null >"$STATE/log/init.log" 2>&1 9>&-

  wait_for "the control plane" admin_kubectl get serviceaccount/default configmap/kube-root-ca.crt
  if [[ $mode == node ]]; then
    wait_for "the node" node_schedulable
    import_pause_image
    import_nats_image
    wait_for kube-proxy proxy_ready
    wait_for DNS dns_ready
  fi
  trap - EXIT
  say "up in $SECONDS s"
}

cmd_down() {
  local pid
  if pid=$(init_pid); then kill -KILL "$pid"; fi
  [[ ! -f $RUN/cgroups ]] || remove_cgroups
  rm -rf --one-file-system "$RUN"
}

cmd_load_image() {
  (($# == 1)) || usage
  require_up
  import_archive <"$1"
}

cmd_tag_image() {
  (($# >= 2)) || usage
  require_up
  on_node ctr --namespace k8s.io images tag --force "$@" >/dev/null
}

cmd_exec() {
  (($#)) || usage
  require_up
  export KUBECONFIG=$RUN/admin.kubeconfig KUBECACHEDIR=$RUN/cache
  export KVROUTE_E2E_CLUSTER=local
  exec nsenter --target "$(init_pid)" --net "$@"
}

# Both up and down delete files, so they take only a folder that is empty or that up has used.
lock_state() {
  [[ -f $STATE/lock.cluster || -z $(ls -A "$STATE" 2>/dev/null) ]] ||
    die "$STATE is neither empty nor a cluster's folder"
  mkdir -p "$STATE"
  exec 9>"$STATE/lock.cluster"
  flock 9
}

(($# >= 2)) || usage
require_root "the local cluster"
action=$1 STATE=$(realpath -m "$2")
shift 2
[[ $STATE =~ ^[A-Za-z0-9._/-]+$ ]] || die "STATE may hold only letters, digits and . _ - /"
for folder in "$STATE" "$ROOT"; do
  [[ ! $folder/ =~ ^/(run|var/lib|var/log)/ ]] || die "the node mounts over $folder; use another"
done
RUN=$STATE/run PKI=$STATE/run/pki NAME=k8s-$(sha256sum <<<"$STATE" | cut -c1-8)
case $action in
  up | down) lock_state ;;
  load-image | tag-image | exec | _enter | _init) ;;
  *) usage ;;
esac
"cmd_${action//-/_}" "$@"
