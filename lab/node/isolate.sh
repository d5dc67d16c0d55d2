# shellcheck shell=bash
# Turns fresh namespaces into a node on which Kubernetes can use its usual paths and ports.

isolate_files() {
  local folder
  mount -t tmpfs -o mode=755 lab /run
  mkdir -p "$LAB_DIR"/{logs,nodes,pids}

  # Overlays take new files and mount points without the host seeing them.
  for folder in /etc /var/lib; do
    mkdir -p "$LAB_DIR/overlays$folder"/{upper,work}
    mount -t overlay lab "$folder" -o "lowerdir=$folder" \
      -o "upperdir=$LAB_DIR/overlays$folder/upper,workdir=$LAB_DIR/overlays$folder/work"
  done
  mount_node_folders
}

# An added node shares the first node's /etc and /var/lib, but for the folders of
# mount_node_folders. Its /run is new, and holds only the lab's folder.
isolate_added_node_files() {
  (
    cd "$first_node_dir" || exit
    mount -t tmpfs -o mode=755 lab /run
    mount --mkdir --no-canonicalize --rbind . "$first_node_dir"
  )
  mkdir -p "$LAB_DIR"/{logs,pids}
  mount -t tmpfs -o mode=755 lab "$first_node_dir/cni/net.d"
  mount_node_folders
}

mount_node_folders() {
  local folder
  for folder in /etc/{cdi,containerd,nvidia-container-runtime} /var/log \
    /var/lib/{cni,containerd,containers,etcd,gpulet,kubelet}; do
    mount --mkdir -t tmpfs -o mode=755 lab "$folder"
  done

  # For pods' mount propagation. unshare has already cut these mounts off from the host's.
  mount --make-rshared /
}

# No namespace covers these, and the kubelet overwrites any that differs from what it wants.
mask_kernel_settings() {
  local setting value
  while read -r setting value; do
    echo "$value" | install -D /dev/stdin "$LAB_DIR/sysctl/$setting"
    mount --bind "$LAB_DIR/sysctl/$setting" "/proc/sys/$setting"
  done <<SETTINGS
kernel/keys/root_maxbytes 25000000
kernel/keys/root_maxkeys 1000000
kernel/panic 10
kernel/panic_on_oops 1
vm/overcommit_memory 1
vm/panic_on_oom 0
SETTINGS
}

isolate_network() {
  echo "$NODE_NAME" >/proc/sys/kernel/hostname
  echo "127.0.0.1 localhost $NODE_NAME" | install --mode 644 /dev/stdin /etc/hosts
  unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
  ip link set lo up
  ip address add "$LAB_NODE_IP" dev lo
  # With no kube-proxy, the node itself answers at the address of the `kubernetes` Service.
  ip address add "$LAB_API_IP" dev lo
  # It routes between the added nodes. The setting belongs to the lab's network namespace.
  echo 1 >/proc/sys/net/ipv4/ip_forward
}
