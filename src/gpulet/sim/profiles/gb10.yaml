formatVersion: 1
description: A GB10, which shares the CPU's memory and reports none of its own
driver:
  version: "580.95.05"
  cuda: "13.0"
gpus:
  - uuid: GPU-6bf46c69-7d2c-af82-eeea-cbe226e87555
    model: NVIDIA GB10
    minor: 0
    computeCapability: [12, 1]
    pciAddress: "000f:01:00.0"
