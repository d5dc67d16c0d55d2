"""Turns an installation of NVIDIA's into values for gpulet's chart, and the steps to hand over."""
