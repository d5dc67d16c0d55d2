"""Starts agents on simulated nodes, including shapes that have no built-in profile."""

import contextlib
import itertools
import json
from collections.abc import AsyncIterator

from gpulet.demo.rig import Rig, open_rig
from gpulet.model.hardware import PcieLevel
from gpulet.sim.catalogue import to_yaml
from gpulet.sim.profile import DriverProfile, GpuProfile, Profile


def pcie_node(*cpus: list[int]) -> Profile:
    """Each CPU is given as the number of GPUs on each of its PCIe switches."""
    places = [
        (cpu, switch)
        for cpu, switches in enumerate(cpus)
        for switch, count in enumerate(switches)
        for _ in range(count)
    ]

    def level(a: tuple[int, int], b: tuple[int, int]) -> PcieLevel:
        return PcieLevel.SWITCH if a == b else PcieLevel.CPU if a[0] == b[0] else PcieLevel.SYSTEM

    gpus = tuple(
        GpuProfile(
            uuid=f"GPU-{index:08x}-0000-0000-0000-000000000000",
            minor=index,
            pci_address=f"0000:{index + 1:02x}:00.0",
            numa_node=place[0],
            pcie=tuple(level(place, other) for other in places),
        )
        for index, place in zip(itertools.count(), places)
    )
    return Profile(format_version=1, driver=DriverProfile("580.178.04"), gpus=gpus)


@contextlib.asynccontextmanager
async def serving(
    profile: str | Profile, *arguments: str, config: object = None
) -> AsyncIterator[Rig]:
    async with open_rig() as rig:
        if isinstance(profile, Profile):
            (rig.folder / "node.yaml").write_text(to_yaml(profile))
            profile = str(rig.folder / "node.yaml")
        (rig.folder / "config.json").write_text(json.dumps(config))
        await rig.kubelet.start()
        rig.start_agent(
            "--simulate", profile, f"--config-file={rig.folder}/config.json", *arguments
        )
        await rig.kubelet.until(rig.kubelet.healthy)
        yield rig
