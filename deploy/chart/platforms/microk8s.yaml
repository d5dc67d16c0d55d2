hostPaths:
  kubeletRoot: /var/snap/microk8s/common/var/lib/kubelet
