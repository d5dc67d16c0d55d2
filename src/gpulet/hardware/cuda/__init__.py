"""Runs a kernel on a GPU through CUDA's driver API, in a child process."""
