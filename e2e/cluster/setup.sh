#!/usr/bin/env bash
# Installs what is missing for each PART, and nothing else.
#
#   setup.sh PART...
#
#   tools          kubectl, helm, the Kubernetes daemons and the linters, from conda-forge
#   control-plane  Debian's packages for running a control plane
#   node           Debian's packages for running pods
#   builder        buildah, and a stand-in for the Dockerfile's base image
set -euo pipefail
# shellcheck source=e2e/cluster/common.sh
source "$(dirname "$0")/common.sh"

# Later releases of Kubernetes drop cgroup v1 and Debian 12's containerd.
CONDA_PACKAGES=(kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34
  kubernetes-helm etcd coredns runc cni-plugins actionlint shellcheck)

install_debian() { # PACKAGE...
  local package missing=()
  command -v apt-get >/dev/null || die "without a container engine, this needs Debian"
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  require_root "installing ${missing[*]}"
  say "installing ${missing[*]}"
  # An unrelated source that is broken fails the update, but not the install.
  apt-get update -qq || true
  DEBIAN_FRONTEND=noninteractive retry apt-get install -qq --no-install-recommends \
    -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null
}

create_conda_prefix() { # PREFIX ARGUMENT...
  command -v micromamba >/dev/null ||
    die "micromamba is missing: it installs the Kubernetes tools from conda-forge. Put it on PATH."
  rm -rf "$1"
  micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}

setup_tools() {
  mkdir -p "${TOOLS%/*}"
  exec 9>"$TOOLS.lock"
  flock 9
  [[ $(cat "$TOOLS/.installed" 2>/dev/null) != "${CONDA_PACKAGES[*]}" ]] || return 0
  say "installing ${CONDA_PACKAGES[*]}"
  retry create_conda_prefix "$TOOLS" "${CONDA_PACKAGES[@]}"
  echo "${CONDA_PACKAGES[*]}" >"$TOOLS/.installed"
}

setup_control_plane() { install_debian iproute2 openssl curl; }

setup_node() { install_debian containerd runc iptables conntrack busybox-static nats-server; }

bootstrap_debian() { # ROOTFS_DIR
  local mirror
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' |
    grep -m1 '/debian/$') || die "the stand-in base image needs Debian 12's apt sources"
  rm -rf --one-file-system "$1"
  # The private mount namespace keeps the target's /proc and /sys off the machine.
  unshare --mount --pid --fork --kill-child --mount-proc \
    mmdebstrap --quiet --mode=root --variant=apt \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt=force-unsafe-io \
    --include=passwd bookworm "$1" "$mirror"
}

# Debian with conda-forge's CPython in /usr/local, where the official image has its own.
setup_builder() {
  install_debian buildah mmdebstrap
  mkdir -p "$IMAGE_STORE"
  exec 9>"$IMAGE_STORE/setup.lock"
  flock 9
  ! "$HERE/buildah.sh" inspect --type image "localhost/$BASE_IMAGE" >/dev/null 2>&1 || return 0
  say "making a stand-in for $BASE_IMAGE"
  local rootfs=$IMAGE_STORE/rootfs version=${BASE_IMAGE#python:} container
  retry bootstrap_debian "$rootfs"
  retry create_conda_prefix "$rootfs/usr/local" --always-copy --relocate-prefix /usr/local \
    "python=${version%%-*}" pip
  rm -rf "$rootfs"/usr/local/{conda-meta,man,share/{doc,man,terminfo}}
  container=$("$HERE/buildah.sh" from scratch)
  "$HERE/buildah.sh" add --quiet "$container" "$rootfs" / >/dev/null
  "$HERE/buildah.sh" config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    --env LANG=C.UTF-8 --cmd python3 "$container"
  "$HERE/buildah.sh" commit --quiet --rm --format docker "$container" "localhost/$BASE_IMAGE" \
    >/dev/null
  rm -rf --one-file-system "$rootfs"
}

(($#)) || usage
for part; do
  case $part in
    tools | control-plane | node | builder) ("setup_${part//-/_}") ;;
    *) usage ;;
  esac
done
