"""Measures `gpulet agent` from outside, as the kubelet sees it. Run it with `make bench`."""
