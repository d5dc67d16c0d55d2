from argparse import Namespace
from pathlib import Path

from gpulet.agent.control import fetch_status
from gpulet.cli.output import print_table, styled, to_json
from gpulet.cli.parser import settings_of
from gpulet.model.hardware import Link
from gpulet.model.status import GpuStatus, Status
from gpulet.system.logs import printable

LEGEND = (
    "NV#: # NVLinks; NVS#: # links to NVSwitch; BOARD: one board; PIX, PXB: one or more PCIe\n"
    "switches; PHB: one host bridge; NODE: one CPU; SYS: across CPUs"
)


def run(call: Namespace) -> int:
    status = fetch_status(Path(settings_of(call).state_dir))
    if call.json:
        print(to_json(status), end="")
    else:
        print_status(status)
    return 0 if status.ready and all(gpu.healthy for gpu in status.gpus) else 1


def print_status(status: Status) -> None:
    print(printable(f"{'Ready' if status.ready else 'Not ready'}: {status.summary}"))
    if driver := status.driver:
        cuda = f" (CUDA {driver.cuda_version})" if driver.cuda_version else ""
        print(printable(f"Driver: {driver.version or driver.platform}{cuda} under {driver.root}"))
    if status.resources:
        print()
        print_table(
            ["resource", "healthy", "capacity", "state"],
            [(each.name, each.healthy, each.capacity, each.state) for each in status.resources],
        )
    if status.gpus:
        print()
        print_table(
            ["gpu", "uuid", "model", "memory", "minor", "pci", "numa", "health"],
            map(_gpu_row, status.gpus),
        )
    linked = [gpu for gpu in status.gpus if gpu.links]
    if linked:
        print()
        print_table(
            ["links", *(str(gpu.index) for gpu in linked)],
            [[a.index, *(_link_name(a.links.get(b.uuid or "")) for b in linked)] for a in linked],
        )
        print(LEGEND)


def _gpu_row(gpu: GpuStatus) -> list[object]:
    memory = gpu.memory_bytes and f"{gpu.memory_bytes >> 20} MiB"
    health = (
        styled("healthy", "green") if gpu.healthy else styled(f"unhealthy: {gpu.reason}", "red")
    )
    return [
        gpu.index,
        gpu.uuid,
        gpu.model,
        memory,
        gpu.minor,
        gpu.pci_address,
        gpu.numa_node,
        health,
    ]


def _link_name(link: Link | None) -> str | None:
    if link and link.nvlinks:
        return f"NV{link.nvlinks}"
    if link and link.nvswitch_links:
        return f"NVS{link.nvswitch_links}"
    return link.pcie if link else None
