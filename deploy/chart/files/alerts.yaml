# Prometheus alert rules. For the Prometheus operator, this is the spec of a PrometheusRule.
groups:
  - name: gpulet
    rules:
      - alert: GpuOutOfService
        expr: gpulet_gpu_fault{reason!="Disabled"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }}: {{ $labels.reason }}"
          description: The Node's condition and `gpulet status` give the cause and the remedy.

      - alert: GpuShowsWarnings
        expr: gpulet_gpu_warnings > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} shows signs of trouble"
          description: It is still in service. `gpulet status` lists the signs.

      # A code's series begins at 1, which increase() alone would miss.
      - alert: GpuRaisedXid
        expr: >-
          increase(gpulet_xid_errors_total[10m]) > 0
          or (gpulet_xid_errors_total unless gpulet_xid_errors_total offset 10m)
            and on (instance, UUID) gpulet_gpu_healthy offset 10m
        labels: {severity: info}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} raised XID {{ $labels.xid }}"
          description: If the GPU is still in service, a pod's own program is the likely cause.

      - alert: GpuAllocatedButIdle
        expr: gpulet_allocated_idle_seconds > 3600
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} holds a GPU and does not use it"
          description: No reading has shown any work for over an hour.

      - alert: GpuLeak
        expr: gpulet_leaks > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPUs of {{ $labels.instance }} can be used without an allocation"
          description: "`gpulet status` names the process or the runtime."

      - alert: GpuletDown
        expr: up == 0 and on (job, instance) last_over_time(gpulet_build_info[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The agent at {{ $labels.instance }} cannot be scraped"
          description: If it has stopped, running pods keep their GPUs and new pods get none.

      - alert: GpuletNotReady
        expr: gpulet_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The agent at {{ $labels.instance }} is not ready"
          description: Its /readyz says why.

      - alert: GpuletConfigRefused
        expr: gpulet_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent at {{ $labels.instance }} refused its config"
          description: It runs on the last good one, if it ever had one. `gpulet status` says why.

      - alert: GpuletDegraded
        expr: gpulet_problems > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent at {{ $labels.instance }} has lost a feature"
          description: GPUs are still allocated. `gpulet status` names the problem.

      - alert: GpuletRefusesAllocations
        expr: increase(gpulet_allocations_total{outcome="refused"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The agent at {{ $labels.instance }} refused a pod {{ $labels.resource }}"
          description: The pod's status gives the reason.
