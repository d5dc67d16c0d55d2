"""The container runtime: its config files, and the ways to tell it about GPUs."""
