# GKE Standard, on node pools whose label turns GKE's own plugin off.
args:
  - --gpu-config=/host/etc/nvidia/gpu_config.json
  - --publish-driver-version
nvidiaDriverRoot: /home/kubernetes/bin/nvidia
nodeSelector:
  gke-no-default-nvidia-gpu-device-plugin: "true"
tolerations:
  - {operator: Exists, effect: NoSchedule}
  - {operator: Exists, effect: NoExecute}
priorityClassQuota: true
mps:
  # Each pool has its own config file, which the chart cannot see.
  enabled: true
