# Unlike the lab's other kubelets, this one manages its machine, mostly with the defaults.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: systemd
resolvConf: ""
nodeStatusUpdateFrequency: 3s

# Only the lab's own network reaches the kubelet.
authentication:
  anonymous:
    enabled: true
  webhook:
    enabled: false
authorization:
  mode: AlwaysAllow
