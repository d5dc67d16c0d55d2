"""NVML, confined to a child process because it can hang or crash."""
