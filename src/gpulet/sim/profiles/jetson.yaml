formatVersion: 1
description: A Jetson Orin, which has no NVML and lists its driver in CSV files
platform: tegra
driver:
  version: "36.4.3"
  cuda: "12.6"
  libraries:
    - libcuda.so.1
    - libnvidia-nvvm.so.4
    - libnvidia-ptxjitcompiler.so.1
    - libnvos.so
    - libnvrm_gpu.so
    - libnvrm_mem.so
gpus:
  - uuid: tegra
    model: NVIDIA Jetson AGX Orin Developer Kit
    computeCapability: [8, 7]
