"""Each GPU: does it answer, and is it fit for work?"""

import re
from collections.abc import Iterator

from gpulet.doctor.node.checks import finding
from gpulet.doctor.node.evidence import Evidence
from gpulet.doctor.node.faults import faults_of
from gpulet.hardware.assembly import DISPLAY_MODELS
from gpulet.model.findings import DRIVER_CAUSES, Finding
from gpulet.model.hardware import Platform

# Without the agent, there is no one to tell that a fault is over.
AGENT_STEP = re.compile(r"(, then| and) run `gpulet gpu clear.*")


def gpu_init_failed(node: Evidence) -> Iterator[Finding]:
    inventory = node.inventory
    addresses = {gpu.pci_address for gpu in inventory.gpus}
    if node.driver.platform is not Platform.LINUX or not node.observation or None in addresses:
        return
    missing = [
        card.address
        for card in node.driver.cards
        if card.address not in addresses
        and card.driver in (None, "nvidia")
        and card.model not in DISPLAY_MODELS
    ]
    logged = [line for line in node.driver.log if "RmInitAdapter failed" in line]
    if len(missing) > len(inventory.unidentified) and (inventory.gpus or logged):
        yield finding(
            "gpu-init-failed",
            "the PCI bus has a GPU that the driver could not start",
            [*(f"{address} is not among the driver's GPUs" for address in missing), *logged],
            "power the node off and on; if it stays so, check the card's power and firmware",
            "dmesg | grep NVRM",
        )


def gpu_unreachable(node: Evidence) -> Iterator[Finding]:
    inventory = node.inventory
    silent = inventory.unidentified | {
        gpu.index: inventory.unreachable[gpu.uuid]
        for gpu in inventory.gpus
        if gpu.uuid in inventory.unreachable
    }
    if silent and not inventory.driver_problem:
        yield finding(
            "gpu-unreachable",
            "a GPU is lost, or hangs the calls that are made to it",
            [f"GPU {index}: {why}" for index, why in sorted(silent.items())],
            "drain the node and reboot it; replace a GPU that is lost again",
            "systemctl reboot",
        )


def gpu_fault(node: Evidence) -> Iterator[Finding]:
    if node.driver.problem:
        return
    faults = {n: f for n, f in faults_of(node).items() if n not in node.inventory.unreachable}
    unjoined = {name: fault for name, fault in faults.items() if fault.reason == "Fabric"}
    if unjoined:
        yield finding(
            "fabric-not-ready",
            "a GPU has not joined its NVLink fabric, so CUDA fails with error 802",
            [f"{name}: {fault.cause}" for name, fault in unjoined.items()],
            "run Fabric Manager in the driver's very version",
            "systemctl restart nvidia-fabricmanager",
        )
    if unfit := {name: fault for name, fault in faults.items() if name not in unjoined}:
        remedies = (
            f.remedy if node.status else AGENT_STEP.sub("", f.remedy) for f in unfit.values()
        )
        yield finding(
            "gpu-fault",
            "a GPU is not fit for work",
            [f"{name}: {fault.cause}" for name, fault in unfit.items()],
            "; ".join(dict.fromkeys(remedies)),
        )


def mig_layout(node: Evidence) -> Iterator[Finding]:
    excluded = {gpu.uuid for gpu in node.status.gpus if gpu.excluded} if node.status else set()
    layouts = {
        gpu.index: gpu.mig
        for gpu in node.inventory.gpus
        if gpu.mig and gpu.mig.enabled and gpu.uuid not in excluded
    }
    if problems := [f"GPU {index}: {mig.problem}" for index, mig in layouts.items() if mig.problem]:
        yield finding(
            "mig-unreadable",
            "a GPU's MIG devices cannot be read or opened",
            problems,
            "run the device plugin privileged, with the host's /dev/nvidia-caps",
            symptom_of=DRIVER_CAUSES,
        )
    if empty := [str(index) for index, m in layouts.items() if not (m.devices or m.problem)]:
        yield finding(
            "mig-empty",
            "a GPU is in MIG mode but has no instances, which a reboot removes",
            [f"GPU {index} has no MIG device" for index in empty],
            "create them with `nvidia-smi mig -cgi PROFILE -C`, or turn MIG mode off",
            f"nvidia-smi -i {','.join(empty)} -mig 0",
        )


def gpu_leak(node: Evidence) -> Iterator[Finding]:
    if node.leaks:
        yield finding(
            "gpu-leak",
            "a pod uses a GPU that it was not allocated",
            [leak.message for leak in node.leaks],
            "have that pod request its GPU, and drop its privilege if it has any",
            symptom_of=("any-pod-takes-all-gpus",),
        )


CHECKS = (gpu_init_failed, gpu_unreachable, gpu_fault, mig_layout, gpu_leak)
