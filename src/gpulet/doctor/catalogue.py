"""Every finding that comes from the API server's evidence: its severity, cause and explanations."""

from collections.abc import Iterable
from typing import NamedTuple

from gpulet.model.findings import DRIVER_CAUSES, GPU_CAUSES, Finding, Severity


class Cause(NamedTuple):
    severity: Severity
    summary: str
    symptom_of: tuple[str, ...]


def _error(summary: str, symptom_of: str = "") -> Cause:
    return Cause(Severity.ERROR, summary, tuple(symptom_of.split()))


def _warning(summary: str, symptom_of: str = "") -> Cause:
    return Cause(Severity.WARNING, summary, tuple(symptom_of.split()))


# IDs that CHECKS lacks are those of the node's own catalogue.
DRIVER_DOWN = " ".join([*DRIVER_CAUSES, "device-nodes-missing"])
GPU_DOWN = " ".join([*GPU_CAUSES, "gpu-init-failed"])
REQUEST_IGNORED = (
    "volume-mounts-ignored envvar-ignored cdi-disabled operator-ignores-mounts "
    "operator-ignores-variable dra-without-cdi"
)
CDI_BROKEN = "cdi-spec-missing cdi-spec-invalid cdi-spec-stale cdi-device-unresolvable"
OLD_REPLY = "admitted-by-nvidia-plugin admitted-under-older-driver"
PLUGIN_BROKEN = (
    f"{DRIVER_DOWN} plugin-lacks-driver plugin-missing-symbol plugin-needs-minor plugin-bad-config "
    "plugin-cannot-register plugin-driver-mismatch plugin-driver-not-loaded plugin-gpu-lost "
    "plugin-bad-mig plugin-lacks-privilege plugin-mps-down driver-unsigned driver-blocked "
    "config-key-missing driver-lacks-symbol wsl2-unsupported runtime-program-missing "
    "toolkit-broke-network"
)
NO_CAPACITY = (
    f"{PLUGIN_BROKEN} {GPU_DOWN} plugin-absent system-pod-failing mig-config-failed config-refused "
    "kubelet-unreachable no-device-plugin plugin-not-registered two-plugins"
)
UNHEALTHY = f"{GPU_DOWN} {NO_CAPACITY} plugin-saw-xid device-withheld recovered-gpu-withheld"
NOT_DELIVERED = (
    f"{DRIVER_DOWN} {REQUEST_IGNORED} {OLD_REPLY} runtime-not-selected resource-misspelt "
    "sandboxed-runtime volume-over-driver cuda-devices-hidden variable-overrides-request "
    "device-group-missing device-gone default-runtime-not-nvidia allocation-lost "
    "gvisor-without-gpu"
)

# What explains a node's own findings, and is out of the node's sight.
CAUSES_FROM_AFAR = {
    "driver-missing": "driver-unsigned driver-blocked",
    "driver-not-loaded": "driver-unsigned driver-blocked",
    "no-device-plugin": f"{PLUGIN_BROKEN} system-pod-failing",
    "plugin-not-registered": PLUGIN_BROKEN,
    "config-refused": "config-key-missing",
    "mig-empty": "mig-config-failed",
    "mps-daemon-down": "plugin-mps-down",
}

# A node's findings that reach a pod which looks well, by whether the pod asks for a GPU.
SILENT_CAUSES = {
    True: f"{DRIVER_DOWN} {REQUEST_IGNORED}".split(),
    False: ["any-pod-takes-all-gpus", "operator-exposes-all"],
}

# fmt: off
CHECKS = {
    # Scheduling
    "pending-no-gpus": _error(
        "No node that the pod may use offers its GPU resource",
        f"{NO_CAPACITY} no-gpu-capacity resource-misspelt resource-not-offered"),
    "pending-too-large": _error("The pod asks for more GPUs than any node that it may use has"),
    "pending-unhealthy": _error(
        "The pod needs GPUs that are unhealthy", f"gpus-unhealthy {UNHEALTHY}"),
    "pending-in-use": _error("Other pods hold the GPUs that the pod needs"),
    "pending-taint": _error("The pod does not tolerate a taint of the GPU nodes"),
    "pending-selector": _error("The pod's node selector or affinity rules out the GPU nodes"),
    "pending-cordon": _error("The node that could take the pod is cordoned"),
    "pending-other-resource": _error("GPUs are free, but their nodes lack CPU, memory or the like"),
    "pending": _error("The pod is not scheduled", "resource-misspelt resource-not-offered"),
    "claim-missing": _error("The pod names a ResourceClaim or a template that does not exist"),
    "claim-unallocated": _error("The pod's ResourceClaim cannot be allocated"),
    # Workloads
    "quota-exceeded": _error("A ResourceQuota leaves no room for the pod"),
    "runtime-class-unknown": _error("The pod names a RuntimeClass that does not exist"),
    "pod-not-created": _error(
        "The workload's pods are refused", "quota-exceeded runtime-class-unknown"),
    # The pod's spec
    "resource-misspelt": _error("A resource name is misspelt"),
    "resource-not-offered": _error("The cluster offers its GPUs under other names"),
    "no-gpu-requested": _error("The pod looks for a GPU but asks for none", "relies-on-variable"),
    "limit-on-sibling": _error("The GPU limit is on another container of the pod"),
    "relies-on-variable": _warning("The pod sets NVIDIA_VISIBLE_DEVICES in place of a request"),
    "variable-overrides-request": _warning(
        "The pod's NVIDIA_VISIBLE_DEVICES replaces the GPUs that it was allocated"),
    "cuda-devices-hidden": _error("CUDA_VISIBLE_DEVICES hides the container's GPUs"),
    "privileged-sees-all": _warning("A privileged container sees every GPU of its node"),
    # The pod on its node
    "runtime-handler-missing": _error(
        "The node's runtime has no handler for the pod's RuntimeClass", "handler-misspelt"),
    "runtime-not-selected": _error(
        "The plugin relies on NVIDIA's runtime, and the pod runs under another",
        "default-runtime-not-nvidia"),
    "allocation-lost": _error("The kubelet has no device for a running container with a GPU limit"),
    "sandboxed-runtime": _warning("A Kata sandbox keeps the host's GPUs from the pod"),
    "gvisor-without-gpu": _error("gVisor does not pass the pod's GPU into its sandbox"),
    "volume-over-driver": _warning("A volume covers a folder in which the driver is mounted"),
    "volume-blocks-driver": _error(
        "A read-only volume covers a folder in which the driver is mounted"),
    "device-group-missing": _error("The container's user may not open the GPU's device nodes"),
    "replicas-share-gpu": _warning("Replicas that a container asks for may be of one GPU"),
    "mps-own-shm": _error("The pod's own /dev/shm hides that of the MPS daemon"),
    # Admission and start
    "admitted-before-plugin": _error(
        "The kubelet took the pod before the plugin had registered", UNHEALTHY),
    "allocation-outdated": _error(
        "The devices that the pod held are unhealthy, or no longer offered",
        f"device-gone {UNHEALTHY}"),
    "bound-without-gpus": _error("The pod was bound to a node that had too few GPUs free"),
    "preference-failed": _error("The plugin failed to choose GPUs for the pod", UNHEALTHY),
    "kubelet-miscounts": _error(
        "The kubelet had fewer GPUs free than the scheduler counted", "devices-held-by-gone-pod"),
    "too-many-replicas": _error("The plugin gives a container one replica of a shared GPU only"),
    "topology-refused": _error("The kubelet cannot fit the pod's GPUs and CPUs on one NUMA node"),
    "admission-failed": _error("The kubelet refused the pod", UNHEALTHY),
    "claim-unprepared": _error("The node cannot prepare the pod's ResourceClaim", UNHEALTHY),
    "cdi-unresolvable": _error("The runtime has no CDI spec for the pod's device", CDI_BROKEN),
    "driver-file-gone": _error(
        "A driver file that the container needs is gone", f"{OLD_REPLY} {CDI_BROKEN}"),
    "hook-missing": _error(
        "A hook of NVIDIA's toolkit is missing from the host",
        "cdi-hook-missing runtime-program-missing"),
    "image-needs-newer-driver": _error("The image requires a newer CUDA than the driver supports"),
    "gpu-unknown": _error("The pod's GPU is no longer on the node", "device-gone"),
    "gvisor-refuses-driver": _error(
        "gVisor cannot reach the node's driver, or does not know its version", DRIVER_DOWN),
    "toolkit-hook-failed": _error("NVIDIA's toolkit failed to set the container up", DRIVER_DOWN),
    # The pod's log
    "cuda-driver-insufficient": _error(
        "CUDA error 35: the container has no driver, or one too old for its CUDA", NOT_DELIVERED),
    "cuda-not-ready": _error("CUDA error 802: the NVLink fabric is not up", "fabric-not-ready"),
    "cuda-driver-mismatch": _error(
        "CUDA error 803 or 804: the container's libraries do not match the kernel module",
        DRIVER_DOWN),
    "cuda-no-device": _error("The container finds no GPU or no driver", NOT_DELIVERED),
    "gpu-access-lost": _error("A running container has lost its GPU", "access-lost-on-reload"),
    "gpu-access-denied": _error(
        "The container is denied its GPU", "device-group-missing selinux-denial"),
    "cuda-hardware-error": _error("The container's GPU has a hardware fault", UNHEALTHY),
    "cuda-out-of-memory": _warning(
        "The container ran out of GPU memory", "gpu-used-by-host"),
    "mps-unreachable": _error(
        "The container cannot reach the MPS daemon", "mps-own-shm plugin-mps-down mps-daemon-down"),
    "library-hidden": _warning(
        "The container cannot load a library, which a folder that gpulet mounts may hide"),
    "graphics-missing": _error(
        "The container lacks the video or graphics libraries", NOT_DELIVERED),
    # Nodes
    "no-gpu-capacity": _error("A GPU node offers no GPU", NO_CAPACITY),
    "gpus-unhealthy": _error("Some of a node's GPUs are not allocatable", UNHEALTHY),
    "dra-without-cdi": _error("The node gives GPUs by DRA, and its containerd does not act on CDI"),
    "plugin-absent": _error("No device plugin runs on a GPU node"),
    "system-pod-failing": _error("A plugin, toolkit or driver pod does not stay up", PLUGIN_BROKEN),
    "two-plugins": _warning("Two device plugins run on one node", "rival-plugin"),
    "config-key-missing": _error("The node asks for a config that the ConfigMap lacks"),
    "sharing-ignored": _warning(
        "The ConfigMap shares GPUs, but the node offers them whole",
        "plugin-bad-config config-refused sharing-not-applied"),
    "mig-config-failed": _error("NVIDIA's MIG manager could not apply the node's layout"),
    "operator-ignores-mounts": _error(
        "The plugin asks for GPUs by volume mounts, which the toolkit's pod does not accept",
        "volume-mounts-ignored"),
    "operator-ignores-variable": _error(
        "The plugin asks for GPUs by a variable, which the toolkit's pod does not accept",
        "envvar-ignored"),
    "operator-exposes-all": _warning(
        "The toolkit's pod lets any pod take all GPUs of a node", "any-pod-takes-all-gpus"),
    "toolkit-broke-network": _error(
        "The runtime has lost its network plugin since the toolkit's pod rewrote its config"),
    # The logs of NVIDIA's pods
    "plugin-lacks-driver": _error(
        "NVIDIA's plugin was started without the driver's libraries",
        f"{DRIVER_DOWN} default-runtime-not-nvidia"),
    "plugin-missing-symbol": _error(
        "The driver is too old for NVIDIA's plugin", "driver-lacks-symbol"),
    "plugin-needs-minor": _error("NVIDIA's plugin is too old for WSL2", "wsl2-unsupported"),
    "plugin-driver-mismatch": _error(
        "The driver's libraries and kernel module differ in version", DRIVER_DOWN),
    "plugin-driver-not-loaded": _error(
        "The kernel module is not loaded", f"{DRIVER_DOWN} driver-unsigned driver-blocked"),
    "plugin-gpu-lost": _error("A GPU has fallen off the bus", GPU_DOWN),
    "plugin-saw-xid": _error(
        "NVIDIA's plugin withdrew a GPU after an XID, and never returns it",
        f"{GPU_DOWN} recovered-gpu-withheld"),
    "plugin-cannot-register": _error(
        "The plugin cannot reach the kubelet's socket", "kubelet-unreachable"),
    "plugin-bad-config": _error("NVIDIA's plugin refuses its config"),
    "plugin-bad-mig": _error(
        "The MIG layout does not suit the MIG strategy", "mig-config-failed mig-empty"),
    "plugin-lacks-privilege": _error(
        "NVIDIA's plugin may not query the MIG devices", "mig-unreadable"),
    "plugin-mps-down": _error("NVIDIA's plugin is waiting for the MPS daemon"),
    "driver-unsigned": _error(
        "Secure Boot rejects the driver container's kernel module", "module-unsigned"),
    "driver-blocked": _error(
        "Another driver, such as nouveau, holds the GPUs", "gpu-bound-elsewhere"),
}
# fmt: on

# Each cause that has no check, and why.
NOT_DETECTED = {
    "A variable set by the image, `envFrom` or `valueFrom`": "only a pod's literal values are read",
    "Pod affinity, spread, ports or volumes that rule a node out": (
        "doctor quotes the scheduler when it finds no other obstacle"
    ),
    "Which of a ResourceClaim's selectors rules a device out": "CEL is quoted, not evaluated",
    "A gVisor pod without nvproxy, while its log shows no error": "runsc's config is not read",
    "A lost allocation of a static pod": "the kubelet knows it by another UID",
    "A container left unstarted because the toolkit restarted the runtime": (
        "its status is that of one about to start, and nothing records why the runtime restarted"
    ),
}


def finding(
    id: str, subject: str, evidence: Iterable[str], remedy: str, fix: str | None = None
) -> Finding:
    severity, summary, symptom_of = CHECKS[id]
    return Finding(id, severity, subject, summary, tuple(evidence), remedy, fix, symptom_of)
