"""NVIDIA GPUs for Kubernetes pods."""

__version__ = "0.1.0"

DEFAULT_STATE_DIR = "/var/lib/gpulet"
