formatVersion: 1
description: Eight A100s on NVSwitch, in pairs on PCIe switches, with minors that are not their indexes
driver:
  version: "570.133.20"
  cuda: "12.8"
gpus:
  - uuid: GPU-0fd630f1-f29d-0da9-953f-48f1a09f76b5
    model: NVIDIA A100-SXM4-40GB
    minor: 2
    memoryBytes: 42949672960
    computeCapability: [8, 0]
    pciAddress: "0000:07:00.0"
    numaNode: 0
    nvswitchLinks: 12
    pcie: [null, PXB, NODE, NODE, SYS, SYS, SYS, SYS]
  - uuid: GPU-0cb1e29c-658c-da14-95e6-0af593bd04cf
    model: NVIDIA A100-SXM4-40GB
    minor: 3
    memoryBytes: 42949672960
    computeCapability: [8, 0]
    pciAddress: "0000:0f:00.0"
    numaNode: 0
    nvswitchLinks: 12
    pcie: [PXB, null, NODE, NODE, SYS, SYS, SYS, SYS]
  - uuid: GPU-8e81973e-0bec-d7b0-3898-d190f9ebdacc
    model: NVIDIA A100-SXM4-40GB
    minor: 0
    memoryBytes: 42949672960
    computeCapability: [8, 0]
    pciAddress: "0000:47:00.0"
    numaNode: 0
    nvswitchLinks: 12
    pcie: [NODE, NODE, null, PXB, SYS, SYS, SYS, SYS]
  - uuid: GPU-6b4cb242-4a23-d596-2217-beaddbc496cb
    model: NVIDIA A100-SXM4-40GB
    minor: 1
    memoryBytes: 42949672960
    computeCapability: [8, 0]
    pciAddress: "0000:4e:00.0"
    numaNode: 0
    nvswitchLinks: 12
    pcie: [NODE, NODE, PXB, null, SYS, SYS, SYS, SYS]
  - uuid: GPU-92276658-1e27-a1c0-8a6a-63ec24ede6a4
    model: NVIDIA A100-SXM4-40GB
    minor: 6
    memoryBytes: 42949672960
    computeCapability: [8, 0]
    pciAddress: "0000:87:00.0"
    numaNode: 1
    nvswitchLinks: 12
    pcie: [SYS, SYS, SYS, SYS, null, PXB, NODE, NODE]
  - uuid: GPU-ae97ba94-d0ed-a82f-8f6d-05584ef8aa38
    model: NVIDIA A100-SXM4-40GB
    minor: 7
    memoryBytes: 42949672960
    computeCapability: [8, 0]
    pciAddress: "0000:90:00.0"
    numaNode: 1
    nvswitchLinks: 12
    pcie: [SYS, SYS, SYS, SYS, PXB, null, NODE, NODE]
  - uuid: GPU-923a7369-94e3-bf91-1a61-dbe22e44158b
    model: NVIDIA A100-SXM4-40GB
    minor: 4
    memoryBytes: 42949672960
    computeCapability: [8, 0]
    pciAddress: "0000:b7:00.0"
    numaNode: 1
    nvswitchLinks: 12
    pcie: [SYS, SYS, SYS, SYS, NODE, NODE, null, PXB]
  - uuid: GPU-18f135d2-5f55-7203-3018-50c5a38fd547
    model: NVIDIA A100-SXM4-40GB
    minor: 5
    memoryBytes: 42949672960
    computeCapability: [8, 0]
    pciAddress: "0000:bd:00.0"
    numaNode: 1
    nvswitchLinks: 12
    pcie: [SYS, SYS, SYS, SYS, NODE, NODE, PXB, null]
