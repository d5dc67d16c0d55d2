"""A simulated node: a tree of driver files, and answers to NVML calls."""
