formatVersion: 1
description: Two bridged A100s, an L4 and a T4
driver:
  version: "570.133.20"
  cuda: "12.8"
gpus:
  - uuid: GPU-3f98e277-4cbd-87ad-5c90-a9587403e430
    model: NVIDIA A100 80GB PCIe
    minor: 1
    memoryBytes: 85899345920
    computeCapability: [8, 0]
    pciAddress: "0000:17:00.0"
    numaNode: 0
    pcie: [null, NODE, SYS, SYS]
    nvlinks: [0, 12, 0, 0]
  - uuid: GPU-c7a2ea20-b2f1-4c94-2e05-319acb5c7427
    model: NVIDIA A100 80GB PCIe
    minor: 0
    memoryBytes: 85899345920
    computeCapability: [8, 0]
    pciAddress: "0000:31:00.0"
    numaNode: 0
    pcie: [NODE, null, SYS, SYS]
    nvlinks: [12, 0, 0, 0]
  - uuid: GPU-4cdd2055-930d-6eaf-14f4-733f3e7d1bfb
    model: NVIDIA L4
    minor: 3
    memoryBytes: 24152899584
    computeCapability: [8, 9]
    pciAddress: "0000:b1:00.0"
    numaNode: 1
    pcie: [SYS, SYS, null, NODE]
  - uuid: GPU-57ee05cd-e009-02c7-7ebf-f20686734721
    model: Tesla T4
    minor: 2
    memoryBytes: 16106127360
    computeCapability: [7, 5]
    pciAddress: "0000:ca:00.0"
    numaNode: 1
    pcie: [SYS, SYS, NODE, null]
