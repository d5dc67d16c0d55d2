# shellcheck shell=bash
# Starts the programs that every node runs.

# await DESCRIPTION CHECK...
await() {
  local description=$1 deadline=$((SECONDS + 90))
  shift
  until "$@" &>"$LAB_DIR/last-check"; do
    lab-service check || die "gave up waiting for $description"
    ((SECONDS < deadline)) || die "timed out waiting for $description: $(<"$LAB_DIR/last-check")"
    sleep 0.2
  done
}

node_takes_pods() {
  local ready='{.status.conditions[?(@.type=="Ready")].status}' taints='{.spec.taints}'
  [[ $(kubectl get node "$NODE_NAME" --output "jsonpath=$ready$taints") == True ]]
}

# start_runtime POD_SUBNET
start_runtime() {
  local archive
  cp "$LAB_CONFIG/containerd.toml" /etc/containerd/config.toml
  sed "s|10.202.0.0/16|$1|" "$lab_source/config/network.conflist" |
    install -D --mode 644 /dev/stdin "$first_node_dir/cni/net.d/lab.conflist"
  lab-service start containerd
  await containerd ctr version
  # The chart's image is there only once load-gpulet has run.
  for archive in "$(part_folder images)"/*.tar "$first_node_dir/image/gpulet.tar"; do
    [[ ! -e $archive ]] || ctr images import "$archive" >/dev/null
  done
}
