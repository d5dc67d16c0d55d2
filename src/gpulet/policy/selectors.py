"""The ways in which a config or a command names a GPU."""

import fnmatch
import re

from gpulet.model.hardware import Gpu, spell_pci_address

PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.0)?")


def matches(pattern: str, text: str) -> bool:
    """`*` stands for anything. Nothing else in a pattern is special."""
    return fnmatch.fnmatchcase(text, re.sub(r"([?\[])", r"[\1]", pattern))


def selects(selector: int | str, gpu: Gpu) -> bool:
    """By index, UUID, PCI address, or a model's pattern with spaces or as its label spells it."""
    text = str(selector).strip().lower()
    if address := PCI_ADDRESS.fullmatch(text):
        return gpu.pci_address == spell_pci_address(int(address[1] or "0", 16), address[2])
    model = (gpu.model or "").lower().replace(" ", "-")
    return text in (str(gpu.index), gpu.uuid.lower()) or matches(text.replace(" ", "-"), model)
