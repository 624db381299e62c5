#!/usr/bin/env bash
# Runs buildah on the project's own image store, leaving no mount or file elsewhere.
#
#   buildah.sh ARGUMENT...
set -euo pipefail
# shellcheck source=e2e/cluster/common.sh
source "$(dirname "$0")/common.sh"

if [[ $$ != 1 ]]; then
  require_root buildah
  mkdir -p "$IMAGE_STORE/tmp"
  # Each run has its own /run, where buildah keeps its locks, so runs take turns here instead.
  exec flock --close "$IMAGE_STORE/lock" \
    unshare --mount --pid --fork --kill-child --mount-proc "$0" "$@"
fi

# buildah writes to /run, /var/lib and /etc/cni whatever --root says.
resolver=$(cat /etc/resolv.conf)
mount -n -t tmpfs tmpfs /run
mount -n -t tmpfs tmpfs /var/lib
[[ -e /etc/resolv.conf ]] || install -D /dev/stdin "$(realpath -m /etc/resolv.conf)" <<<"$resolver"
printf '[network]\nnetwork_config_dir = "/run/cni"\n' >/run/containers.conf
CONTAINERS_CONF=/run/containers.conf TMPDIR=$IMAGE_STORE/tmp \
  buildah --root "$IMAGE_STORE/root" --runroot /run/buildah --storage-driver overlay "$@"
