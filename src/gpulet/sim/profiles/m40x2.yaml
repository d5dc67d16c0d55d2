formatVersion: 1
description: Two M40s on a driver from 2016, which lacks the newer NVML symbols
driver:
  version: "375.26"
  cuda: "8.0"
  libraries:
    - libcuda.so.1
    - libEGL_nvidia.so.0
    - libGLX_nvidia.so.0
    - libnvcuvid.so.1
    - libnvidia-compiler.so.V
    - libnvidia-eglcore.so.V
    - libnvidia-encode.so.1
    - libnvidia-fatbinaryloader.so.V
    - libnvidia-glcore.so.V
    - libnvidia-glsi.so.V
    - libnvidia-ml.so.1
    - libnvidia-opencl.so.1
    - libnvidia-ptxjitcompiler.so.V
    - libnvidia-tls.so.V
  missingSymbols:
    - nvmlDeviceGetCudaComputeCapability
    - nvmlDeviceGetCurrentClocksEventReasons
    - nvmlDeviceGetFieldValues
    - nvmlDeviceGetNvLinkRemoteDeviceType
    - nvmlDeviceGetNvLinkRemotePciInfo_v2
    - nvmlDeviceGetPciInfo_v3
    - nvmlEventSetWait_v2
    - nvmlInitWithFlags
    - nvmlSystemGetCudaDriverVersion
gpus:
  - uuid: GPU-9be4bcfc-49b6-4a08-72e6-cc3ababced20
    model: Tesla M40
    minor: 1
    memoryBytes: 11995578368
    computeCapability: [5, 2]
    pciAddress: "0000:04:00.0"
    numaNode: 0
    pcie: [null, PIX]
  - uuid: GPU-830e07bc-1e39-8f10-12bd-4acefaecbd38
    model: Tesla M40
    minor: 0
    memoryBytes: 11995578368
    computeCapability: [5, 2]
    pciAddress: "0000:05:00.0"
    numaNode: 0
    pcie: [PIX, null]
