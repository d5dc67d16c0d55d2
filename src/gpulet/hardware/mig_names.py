"""MIG profile names, as NVIDIA's plugin spells them."""

MIB, GIB = 1 << 20, 1 << 30

# The slices and the suffix of each NVML_GPU_INSTANCE_PROFILE constant. A constant means the same
# on every model, which the profile IDs that `nvidia-smi` shows do not.
PROFILE_KINDS = {
    0: (1, ""),
    1: (2, ""),
    2: (3, ""),
    3: (4, ""),
    4: (7, ""),
    5: (8, ""),
    6: (6, ""),
    7: (1, "+me"),
    8: (2, "+me"),
    9: (1, ""),
    10: (1, "+gfx"),
    11: (2, "+gfx"),
    12: (4, "+gfx"),
    13: (1, "-me"),
    14: (2, "-me"),
    15: (1, "+me.all"),
    16: (2, "+me.all"),
    17: (3, "+gfx"),
}


def instance_name(kind: int, memory_bytes: int, gpu_memory_bytes: int) -> str:
    """The memory in a name is nominal: whole eighths of the GPU's whole GiB, with halves up."""
    slices, suffix = PROFILE_KINDS[kind]
    eighths = -(-8 * memory_bytes // gpu_memory_bytes)
    gpu_gib = -(-gpu_memory_bytes // GIB)
    return f"{slices}g.{(eighths * gpu_gib + 4) // 8}gb{suffix}"
