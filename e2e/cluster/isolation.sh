# shellcheck shell=bash
# Keeps the local cluster off the machine's network, mounts and sysctls. Sourced by cluster.sh.
# This prevents accidents. It is no security boundary: a privileged pod could still get out.

# In every hierarchy, one new child of the caller's cgroup, so that the caller's limits apply.
make_cgroups() {
  local controllers path mount dir
  while IFS=: read -r _ controllers path; do
    if [[ -n $controllers ]]; then
      mount=$(findmnt -nrf -t cgroup -O "${controllers%%,*}" -o TARGET) || continue
    else
      mount=$(findmnt -nrf -t cgroup2 -o TARGET) || continue
    fi
    dir=$mount${path%/}/$NAME
    echo "$dir $mount $controllers" >>"$RUN/cgroups"
    mkdir "$dir"
    # A new cpuset accepts no process until it has processors and memory.
    if [[ ,$controllers, == *,cpuset,* ]]; then
      cat "$dir/../cpuset.cpus" >"$dir/cpuset.cpus"
      cat "$dir/../cpuset.mems" >"$dir/cpuset.mems"
    fi
    # By default the whole cluster would get one process's share of a busy machine.
    if [[ ,$controllers, == *,cpu,* ]]; then echo 8192 >"$dir/cpu.shares"; fi
  done </proc/self/cgroup
}

join_cgroups() {
  local dir
  while read -r dir _; do echo $$ >"$dir/cgroup.procs"; done <"$RUN/cgroups"
}

# A cgroup cannot be removed while it holds a process, so this also waits for them all to end.
remove_cgroups() {
  local dir deadline=$((SECONDS + 120))
  while read -r dir _; do
    [[ $dir == /sys/fs/cgroup/*"$NAME" ]] || die "unexpected entry in $RUN/cgroups: $dir"
    while [[ -d $dir ]] && ! find "$dir" -depth -type d -delete 2>/dev/null; do
      ((SECONDS < deadline)) || die "cannot remove $dir"
      sleep 0.2
    done
  done <"$RUN/cgroups"
}

# Both ends of the pair stay in the namespace, so there is no way in or out. The default route is
# there only so that connections to a ClusterIP get as far as the NAT rules.
make_network() {
  ip -batch - <<END
link set lo up
link add node0 type veth peer name node0-end
addr add $NODE_IP/24 dev node0
link set node0 up
link set node0-end up
route add default dev node0
END
}

protect_sysctls() {
  local setting file
  # Read-only, except net/, which belongs to the network namespace.
  mount --bind /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net
  mount -o remount,bind,ro /proc/sys
  # kubelet insists on these machine-wide values, so it is shown plain files that hold them.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$RUN/sysctl/${setting%=*}
    mkdir -p "${file%/*}"
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
  done
}

# Swaps the machine's cgroup mounts for ones whose root is the cluster's own cgroup.
mount_own_cgroups() {
  local mount controllers
  umount --recursive /sys
  mount -t sysfs sysfs /sys
  mount -o remount,bind,ro /sys
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  while read -r _ mount controllers; do
    mkdir -p "$mount"
    if [[ -n $controllers ]]; then
      mount -t cgroup -o "$controllers" cgroup "$mount"
    else
      mount -t cgroup2 cgroup2 "$mount"
    fi
  done <"$RUN/cgroups"
}

isolate_mounts() {
  # First, so that mount(8) keeps its records off the machine.
  mount -n -t tmpfs -o mode=755 tmpfs /run
  mount -t proc proc /proc
  protect_sysctls
  mount_own_cgroups
  # kubelet, containerd and CNI have these paths built in. Images and volumes stay in memory,
  # where they load several times faster and vanish with the namespace.
  mount -t tmpfs -o mode=755 tmpfs /var/lib
  mount --bind "$STATE/log" /var/log
  # Shared among the node and its pods only: the link to the machine's mounts is already cut.
  mount --make-rshared /
}
