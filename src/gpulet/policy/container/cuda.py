"""Which libcuda a container loads, judged without opening its image."""

import re
from collections.abc import Sequence

from gpulet.model.container import Part, Supply
from gpulet.policy.driver_mounts import CUDA_IMAGE_LIBRARY_DIR

LIBRARY_PATH = "LD_LIBRARY_PATH"
COMPAT_DIR = "/usr/local/cuda/compat"
# A pod overrides either rule by setting its variable to true or false.
ADD_DRIVER, USE_COMPAT = "GPULET_DRIVER_LIBRARY_PATH", "GPULET_CUDA_COMPAT"

DATA_CENTER = re.compile(r"\b(Tesla|Server Edition|G[BH]\d{3}|[ABHL]\d{1,3}[A-Z]?|T4G)\b")
DESKTOP = re.compile(r"GeForce|TITAN|Quadro|RTX A")


def switch(value: str | None) -> bool | None:
    """As NVIDIA's programs spell a boolean. Anything else is no choice."""
    spellings = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}
    return spellings.get((value or "").lower())


def is_data_center(model: str | None) -> bool:
    """Only these support forward compatibility; on the others it fails with CUDA error 804."""
    return bool(model and DATA_CENTER.search(model) and not DESKTOP.search(model))


def library_path(env: dict[str, str], parts: Sequence[Part], supply: Supply) -> dict[str, str]:
    """The driver's folder holds only what a compat folder shadows, so nothing else changes."""
    entries = env[LIBRARY_PATH].split(":") if env.get(LIBRARY_PATH) else []
    if switch(env.get(ADD_DRIVER)) is not False and CUDA_IMAGE_LIBRARY_DIR not in entries:
        entries.append(CUDA_IMAGE_LIBRARY_DIR)
    choice = switch(env.get(USE_COMPAT))
    if _needs_compat(env, parts, supply) if choice is None else choice:
        entries = [COMPAT_DIR, *(entry for entry in entries if entry != COMPAT_DIR)]
    return {LIBRARY_PATH: ":".join(entries)} if entries else {}


def _needs_compat(env: dict[str, str], parts: Sequence[Part], supply: Supply) -> bool:
    major = re.match(r"(\d{1,3})\b", env.get("CUDA_VERSION", "")) or re.search(
        r"cuda>=(\d{1,3})\b", env.get("NVIDIA_REQUIRE_CUDA", "")
    )
    is_ahead = major and supply.cuda_version and int(major[1]) > supply.cuda_version[0]
    return bool(is_ahead and parts and all(is_data_center(part.model) for part in parts))
