formatVersion: 1
description: A laptop's GeForce under WSL2, where NVML has no minor number
platform: wsl2
driver:
  version: "516.94"
  cuda: "11.7"
  libraries:
    - libcuda.so.1
    - libd3d12.so
    - libd3d12core.so
    - libnvcuvid.so.1
    - libnvidia-encode.so.1
    - libnvidia-ml.so.1
    - libnvidia-opticalflow.so.1
    - libdxcore.so
gpus:
  - uuid: GPU-5790f82e-c1d3-fcff-2a3a-f4d46b0a18e8
    model: NVIDIA GeForce GTX 1060 3GB
    memoryBytes: 3221225472
    computeCapability: [6, 1]
    pciAddress: "0000:01:00.0"
