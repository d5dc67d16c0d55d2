"""The pods of the soak. Each GPU container writes what it sees to its termination message."""

from dataclasses import dataclass

from ..harness.pod import pod_manifest
from . import layout

PODS = "/api/v1/namespaces/default/pods"
KIND_LABEL = "lab.test/kind"
FOREVER_SECONDS = 1_000_000

CLAIM_TEMPLATE = {
    "apiVersion": "resource.k8s.io/v1",
    "kind": "ResourceClaimTemplate",
    "metadata": {"name": "soak"},
    "spec": {
        "spec": {
            "devices": {
                "requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}]
            }
        }
    },
}

# It looks as it starts and as it ends. Every node has the same clock in /proc/uptime.
SCRIPT = """
look() {
  read -r now _ </proc/uptime
  echo "time $now"
  nvidia-smi
  load-libraries libcuda.so.1
  if [ -S "$CUDA_MPS_PIPE_DIRECTORY/control" ]; then echo "MPS is there"; fi
}
trap 'is_ending=true' TERM
look >/dev/termination-log 2>&1
if [ -z "$is_ending" ]; then sleep "$1" & wait; fi
look >>/dev/termination-log 2>&1
"""


@dataclass(frozen=True)
class Kind:
    """One way in which a pod asks for a GPU."""

    name: str
    resource: str | None
    """None for a ResourceClaim."""
    gpus: list[int]
    """The indexes of the GPUs that may serve it."""
    long_running_on: tuple[str, ...]
    """The nodes that each have one such pod for the whole soak."""

    @property
    def is_shared(self):
        return self.resource in (layout.TIME_SLICED, layout.MPS)


KINDS = {
    kind.name: kind
    for kind in (
        Kind("plain", layout.WHOLE, layout.WHOLE_GPUS, ("lab-2",)),
        # A restarted kubelet admits a finished init container again, so these are most at risk.
        Kind("init", layout.WHOLE, layout.WHOLE_GPUS, tuple(layout.FILE_OF_NODE)),
        Kind("sidecar", layout.WHOLE, layout.WHOLE_GPUS, ("lab-3",)),
        Kind("replica", layout.TIME_SLICED, layout.SHARED_GPUS, ("lab-4",)),
        Kind("mig", layout.MIG, layout.MIG_GPUS, ("lab-2",)),
        Kind("mps", layout.MPS, layout.SHARED_GPUS, ("lab-3",)),
        Kind("dra", None, layout.DRA_GPUS, ("lab-4",)),
    )
}


def job_pod(name, kind, seconds):
    """A pod that ends by itself, on whichever node the scheduler picks."""
    return _gpu_pod(name, kind, seconds, restartPolicy="Never")


def long_running_pod(name, kind, node_name):
    return _gpu_pod(name, kind, FOREVER_SECONDS, nodeSelector=_only(node_name))


def cpu_bound_pod(name, node_name, cpus):
    """A pod that requests this many CPUs, and keeps them all busy."""
    script = f"trap 'exit 0' TERM; for _ in $(seq {cpus}); do while :; do :; done & done; wait"
    manifest = pod_manifest(command=["sh", "-c", script], resources={"requests": {"cpu": cpus}})
    manifest["spec"]["nodeSelector"] = _only(node_name)
    return manifest | {"metadata": {"name": name}}


def _only(node_name):
    return {"kubernetes.io/hostname": node_name}


def _gpu_pod(name, kind, seconds, **spec):
    if kind.resource:
        wanted = {"limits": {kind.resource: 1}}
    else:
        wanted = {"claims": [{"name": "gpu"}]}
        spec["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": "soak"}]
    main = _container("main", SCRIPT, seconds, wanted)
    if kind.name == "init":
        spec["initContainers"] = [_container("init", SCRIPT, 0, wanted)]
    elif kind.name == "sidecar":
        sidecar = _container("sidecar", SCRIPT, FOREVER_SECONDS, wanted)
        spec["initContainers"] = [sidecar | {"restartPolicy": "Always"}]
        main = _container("main", "trap 'exit 0' TERM; sleep $1 & wait", seconds, {})
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {KIND_LABEL: kind.name}},
        "spec": spec | {"containers": [main], "automountServiceAccountToken": False},
    }


def _container(name, script, seconds, resources):
    manifest = pod_manifest(
        image="debian-12",
        name=name,
        command=["sh", "-c", script, "sh", str(seconds)],
        resources=resources | {"requests": {"cpu": "100m"}},
    )
    return manifest["spec"]["containers"][0]
