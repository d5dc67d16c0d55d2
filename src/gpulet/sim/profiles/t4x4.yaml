formatVersion: 1
description: Four T4s on PCIe, two on each CPU
driver:
  version: "550.163.01"
  cuda: "12.4"
gpus:
  - uuid: GPU-907a70c3-1012-f037-b64c-e4228c38fb29
    model: Tesla T4
    minor: 0
    memoryBytes: 16106127360
    computeCapability: [7, 5]
    pciAddress: "0000:3b:00.0"
    numaNode: 0
    pcie: [null, PHB, SYS, SYS]
  - uuid: GPU-7f150524-34b9-b5df-9e77-69b10f4205b4
    model: Tesla T4
    minor: 1
    memoryBytes: 16106127360
    computeCapability: [7, 5]
    pciAddress: "0000:5e:00.0"
    numaNode: 0
    pcie: [PHB, null, SYS, SYS]
  - uuid: GPU-c6f87718-6d76-b07e-881e-d162ae2eb154
    model: Tesla T4
    minor: 2
    memoryBytes: 16106127360
    computeCapability: [7, 5]
    pciAddress: "0000:86:00.0"
    numaNode: 1
    pcie: [SYS, SYS, null, PHB]
  - uuid: GPU-ec66a787-95e7-61d1-7731-af10506bf2ef
    model: Tesla T4
    minor: 3
    memoryBytes: 16106127360
    computeCapability: [7, 5]
    pciAddress: "0000:af:00.0"
    numaNode: 1
    pcie: [SYS, SYS, PHB, null]
