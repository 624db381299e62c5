#!/usr/bin/env bash
# Builds the Dockerfile with Docker or Podman. Where neither runs, buildah builds it on a stand-in
# for the base image, and the result is an archive.
#
#   image.sh NAME:TAG [ARCHIVE.tar [SOURCE_DIR]]
#
# PLATFORM, such as linux/amd64, builds for other processors than this machine's.
set -euo pipefail
# shellcheck source=e2e/cluster/common.sh
source "$(dirname "$0")/cluster/common.sh"

(($#)) || usage
image=$1 archive=${2:-} source=${3:-$ROOT}

if engine=$(container_engine); then
  "$engine" build ${PLATFORM:+--platform "$PLATFORM"} --tag "$image" "$source"
  [[ -z $archive ]] || "$engine" save --output "$archive" "$image"
  exit
fi

[[ -z ${PLATFORM:-} ]] || die "PLATFORM needs Docker or Podman"
"$HERE/setup.sh" builder
archive=$(realpath -m "${archive:-$ROOT/dist/kvroute-image.tar}")
mkdir -p "${archive%/*}"
# A private CA that pip needs on this machine is lent to RUN steps, and stays out of the image.
lend_ca=()
if [[ -n ${PIP_CERT:-} ]]; then
  printf '[global]\ncert = /run/pip-ca.pem\n' >"$IMAGE_STORE/pip.conf"
  lend_ca=(--volume "$(realpath "$PIP_CERT"):/run/pip-ca.pem:ro"
    --volume "$IMAGE_STORE/pip.conf:/etc/pip.conf:ro")
fi
retry "$HERE/buildah.sh" bud --pull-never --isolation chroot --layers --format docker \
  --build-arg "BASE_IMAGE=localhost/$BASE_IMAGE" "${lend_ca[@]}" --tag "$image" "$source"
rm -f "$archive"
"$HERE/buildah.sh" push --quiet "$image" "docker-archive:$archive:$image"
say "built $image on a stand-in base image: $archive"
