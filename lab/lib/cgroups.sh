# shellcheck shell=bash
# Gives each lab cgroups of its own, named after the PID of its lab/run. The lab sees them as the
# root, so the cgroups that its kubelet and runc make meet neither the host's nor another lab's.
# An added node's cgroups lie inside the lab's in the same way, named after the node.

has_cgroup_v2() {
  [[ -e /sys/fs/cgroup/cgroup.controllers ]]
}

# Prints the folders in which a lab's cgroups go, one for each hierarchy.
cgroup_parents() {
  local controllers path
  if has_cgroup_v2; then
    # Only the root may both hold processes and pass controllers to its children.
    echo /sys/fs/cgroup
    return
  fi
  while IFS=: read -r _ controllers path; do
    [[ -z $controllers ]] || echo "/sys/fs/cgroup/${controllers#name=}${path%/}"
  done </proc/self/cgroup
}

create_cgroups() {
  local parent cgroup
  for parent in $(cgroup_parents); do
    cgroup=$parent/gpulet-lab.$1
    mkdir "$cgroup"
    # A v1 cpuset takes no process until it has CPUs and memory nodes.
    if ! has_cgroup_v2 && [[ -e $cgroup/cpuset.cpus ]]; then
      cp "$parent"/cpuset.{cpus,mems} "$cgroup"
    fi
  done
}

join_cgroups() {
  local parent
  for parent in $(cgroup_parents); do
    echo $$ >"$parent/gpulet-lab.$1/cgroup.procs"
  done
}

remove_cgroups() {
  local parent cgroup deadline=$((SECONDS + 10))
  for parent in $(cgroup_parents); do
    cgroup=$parent/gpulet-lab.$1
    # A cgroup is busy until the last of its killed processes has gone.
    while [[ -d $cgroup ]] && ! find "$cgroup" -type d -delete 2>/dev/null; do
      if ((SECONDS > deadline)); then
        echo "lab: $cgroup is still in use" >&2
        break
      fi
      sleep 0.05
    done
  done
}

# A lab/run that got SIGKILL leaves its cgroups behind, empty.
remove_abandoned_cgroups() {
  local parent cgroup
  for parent in $(cgroup_parents); do
    for cgroup in "$parent"/gpulet-lab.*; do
      [[ ! -d $cgroup || -d /proc/${cgroup##*.} ]] || remove_cgroups "${cgroup##*.}"
    done
  done
}

# Run inside the lab's namespaces: a fresh mount shows the lab's cgroup as the root.
remount_cgroups() {
  if has_cgroup_v2; then remount_cgroup_v2; else remount_cgroup_v1; fi
}

remount_cgroup_v1() {
  local controllers folder
  umount --recursive /sys/fs/cgroup
  mount -t tmpfs cgroups /sys/fs/cgroup
  while IFS=: read -r _ controllers _; do
    [[ $controllers ]] || continue
    folder=/sys/fs/cgroup/${controllers#name=}
    [[ $controllers != name=* ]] || controllers=none,$controllers
    mount --mkdir -t cgroup -o "$controllers" cgroup "$folder"
  done </proc/self/cgroup
}

remount_cgroup_v2() {
  local controllers
  umount --recursive /sys/fs/cgroup
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  # The lab's cgroup must hold no process when it passes controllers on.
  mkdir -p /sys/fs/cgroup/system
  echo $$ >/sys/fs/cgroup/system/cgroup.procs
  read -ra controllers </sys/fs/cgroup/cgroup.controllers
  echo "${controllers[@]/#/+}" >/sys/fs/cgroup/cgroup.subtree_control
}
