"""Profiles as files: the built-in ones, and snapshots of real nodes."""

import json
from pathlib import Path

import msgspec
import yaml

from gpulet.config.documents import read_document
from gpulet.errors import InputError, suggest
from gpulet.model.hardware import Driver, Gpu, Link
from gpulet.sim.profile import DriverProfile, GpuProfile, Profile

BUILT_IN_DIR = Path(__file__).parent / "profiles"


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN_DIR.glob("*.yaml"))


def load_profile(name_or_path: str) -> Profile:
    if name_or_path in built_in_names():
        return read_document(BUILT_IN_DIR / f"{name_or_path}.yaml", Profile)
    if "/" in name_or_path or "." in name_or_path or Path(name_or_path).is_file():
        return read_document(Path(name_or_path), Profile)
    raise InputError(
        f"there is no profile {name_or_path!r}; {suggest(name_or_path, built_in_names())}"
    )


def profile_of(driver: Driver, gpus: list[Gpu]) -> Profile:
    version = driver.version or "1.0"
    return Profile(
        format_version=1,
        description=", ".join(dict.fromkeys(gpu.model or "unknown GPU" for gpu in gpus)),
        platform=driver.platform,
        driver=DriverProfile(
            version=version,
            cuda=driver.cuda_version and "{}.{}".format(*driver.cuda_version),
            libraries=tuple(sorted(name.replace(version, "V") for name in driver.files.libraries)),
        ),
        gpus=tuple(_gpu_profile(gpu, gpus) for gpu in gpus),
    )


def to_yaml(profile: Profile) -> str:
    document = json.loads(msgspec.json.encode(profile))
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=100)


def _gpu_profile(gpu: Gpu, gpus: list[Gpu]) -> GpuProfile:
    links = [gpu.links.get(peer.uuid, Link()) for peer in gpus]
    pcie, nvlinks = tuple(link.pcie for link in links), tuple(link.nvlinks for link in links)
    return GpuProfile(
        uuid=gpu.uuid,
        model=gpu.model,
        minor=gpu.minor,
        memory_bytes=gpu.memory_bytes,
        compute_capability=gpu.compute_capability,
        pci_address=gpu.pci_address,
        numa_node=gpu.numa_node,
        nvswitch_links=gpu.nvswitch_links,
        pcie=pcie if any(pcie) else (),
        nvlinks=nvlinks if any(nvlinks) else (),
    )
