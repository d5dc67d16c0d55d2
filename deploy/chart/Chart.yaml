apiVersion: v2
name: gpulet
description: NVIDIA GPUs for Kubernetes pods, from one agent and with no runtime hook
version: 0.1.0
appVersion: 0.1.0
