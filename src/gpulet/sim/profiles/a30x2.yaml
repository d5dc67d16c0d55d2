formatVersion: 1
description: Two A30s, which can do MIG but have it off
driver:
  version: "570.133.20"
  cuda: "12.8"
gpus:
  - uuid: GPU-3da313f4-e562-4b0a-97f4-e90493055c9f
    model: NVIDIA A30
    minor: 0
    memoryBytes: 25769803776
    computeCapability: [8, 0]
    pciAddress: "0000:17:00.0"
    numaNode: 0
    pcie: [null, SYS]
  - uuid: GPU-44809b4d-2962-4a5b-81f4-846f73e4f1b1
    model: NVIDIA A30
    minor: 1
    memoryBytes: 25769803776
    computeCapability: [8, 0]
    pciAddress: "0000:ca:00.0"
    numaNode: 1
    pcie: [SYS, null]
