"""What kind of GPU a simulated one is, where its profile does not say."""

import re

from gpulet.sim.profile import GpuProfile

# By words of the model's name. The first that fits counts.
PCI_DEVICE_IDS = {
    "M40": 0x17FD10DE,
    "T4": 0x1EB810DE,
    "A30": 0x20B710DE,
    "A100 80GB": 0x20B210DE,
    "A100": 0x20B010DE,
    "L4": 0x27B810DE,
    "H100": 0x233010DE,
}
# By the lowest compute capability of each.
ARCHITECTURES = {
    (13, 0): "Rubin",
    (10, 0): "Blackwell",
    (9, 0): "Hopper",
    (8, 9): "Ada Lovelace",
    (8, 0): "Ampere",
    (7, 5): "Turing",
    (7, 0): "Volta",
    (6, 0): "Pascal",
    (5, 0): "Maxwell",
    (3, 0): "Kepler",
}


def brand(gpu: GpuProfile) -> str:
    named = (word for word in ("GeForce", "Tesla", "Quadro") if word in _words(gpu))
    return gpu.brand or next(named, "Nvidia")


def architecture(gpu: GpuProfile) -> str | None:
    capability = gpu.compute_capability or (0, 0)
    return next((name for lowest, name in ARCHITECTURES.items() if capability >= lowest), None)


def pci_device_id(gpu: GpuProfile) -> int:
    usual = (id_ for name, id_ in PCI_DEVICE_IDS.items() if {*name.split()} <= {*_words(gpu)})
    return gpu.pci_device_id or next(usual, 0)


def pcie_root(gpu: GpuProfile, address: str) -> str:
    """By default, each quarter of a domain's buses has a root of its own."""
    domain, bus, _ = address.split(":")
    return gpu.pcie_root or f"pci{domain}:{int(bus, 16) & 0xC0:02x}"


def _words(gpu: GpuProfile) -> list[str]:
    return re.findall(r"\w+", gpu.model or "")
