"""Stands in for libnvidia-ml.so: the same symbols, C arguments and return codes."""
