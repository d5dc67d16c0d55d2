driver:
  enabled: false
mig:
  strategy: mixed
daemonsets:
  tolerations:
    - {key: dedicated, operator: Exists}
devicePlugin:
  env:
    - {name: DP_DISABLE_HEALTHCHECKS, value: "48,109"}
    - {name: NO_SUCH_THING, value: "1"}
  config:
    create: true
    name: plugin-config
    default: any
    data:
      any: |
        version: v1
        flags:
          failOnInitError: true
          plugin: {deviceListStrategy: envvar}
dcgm:
  enabled: true
dcgmExporter:
  config:
    name: counters
  serviceMonitor:
    enabled: true
    interval: 1m
