USER-SUPPLIED VALUES:
config:
  default: sliced
  map:
    whole: |
      version: v1
    sliced: |
      version: v1
      sharing:
        timeSlicing:
          resources:
            - {name: nvidia.com/gpu, replicas: 4}
migStrategy: mixed
deviceListStrategy: volume-mounts
nvidiaDriverRoot: /opt/driver
compatWithCPUManager: true
runtimeClassName: nvidia
image:
  tag: v0.17.1
resources:
  limits: {memory: 50Mi}
nodeSelector:
  pool: "y"
podAnnotations:
  build: "1e3"
tolerations:
  - {key: dedicated, operator: Exists}
gfd:
  enabled: true
  noTimestamp: true
legacyDaemonsetAPI: true
