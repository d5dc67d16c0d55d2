"""A stand-in Kubernetes API server on loopback, for outages and faults."""

from .server import ApiServer

__all__ = ["ApiServer"]
