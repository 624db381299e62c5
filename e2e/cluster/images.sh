# shellcheck shell=bash
# Puts images on the local cluster's node, which cannot pull any. Sourced by cluster.sh.

import_archive() { on_node ctr --namespace k8s.io images import - >/dev/null; }

import_tree() { # ROOTFS_DIR NAME [COMMAND_JSON]
  local work digest
  work=$(mktemp -d "$RUN/image.XXXXXX")
  tar -C "$1" --numeric-owner --mode go+rX -cf "$work/layer.tar" .
  digest=$(sha256sum "$work/layer.tar" | cut -d' ' -f1)
  cat >"$work/config.json" <<END
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "config": {"Env": ["PATH=/usr/sbin:/usr/bin:/bin"], "Cmd": ${3:-null}},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$digest"]}}
END
  cat >"$work/manifest.json" <<END
[{"Config": "config.json", "RepoTags": ["$2"], "Layers": ["layer.tar"]}]
END
  tar -C "$work" -c manifest.json config.json layer.tar | import_archive
  rm -rf "$work"
}

import_pause_image() {
  local rootfs=$RUN/pause applet
  install -D "$(command -v busybox)" "$rootfs/bin/busybox"
  for applet in sh sleep; do ln -s busybox "$rootfs/bin/$applet"; done
  import_tree "$rootfs" "$PAUSE_IMAGE" \
    '["sh", "-c", "trap exit TERM INT; sleep 2147483647 & wait"]'
}

# Debian's nats-server and the libraries that it links.
import_nats_image() {
  local rootfs=$RUN/nats program library
  program=$(command -v nats-server)
  install -D "$program" "$rootfs/usr/bin/nats-server"
  for library in $(ldd "$program" 2>/dev/null | grep -o '/[^ ]*'); do
    install -D "$library" "$rootfs$library"
  done
  import_tree "$rootfs" "$NATS_IMAGE"
}
