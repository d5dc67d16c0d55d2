"""The DaemonSet that runs NVIDIA's driver image on one pool, as that image expects to be run."""

from typing import Any

from gpulet.errors import InputError
from gpulet.model.cluster_policy import Driver
from gpulet.model.fleet import Pool
from gpulet.policy.driver_pools import POOL_LABEL, DriverFiles, digest

Object = dict[str, Any]

COMPONENT_LABEL, COMPONENT = "app.kubernetes.io/component", "nvidia-driver"
CONTAINER = "nvidia-driver-ctr"
REVISION_ANNOTATION = "gpulet.io/driver-revision"
VERSION_ANNOTATION = "gpulet.io/driver-version"
DIGEST_ANNOTATION = "gpulet.io/digest"

FIRMWARE_PATH = "/sys/module/firmware_class/parameters/path"
MADE = "DirectoryOrCreate"
# By volume: the path on the host, its type, the path in the container, and the propagation.
HOST_PATHS = {
    "run-nvidia": ("/run/nvidia", MADE, "/run/nvidia", "Bidirectional"),
    "fabric-manager": ("/run/nvidia-fabricmanager", MADE, "/run/nvidia-fabricmanager", "None"),
    "topologyd": ("/run/nvidia-topologyd", MADE, "/run/nvidia-topologyd", "None"),
    "log": ("/var/log", "Directory", "/var/log", "None"),
    "os-release": ("/etc/os-release", "File", "/host-etc/os-release", "None"),
    "system-devices": ("/sys/devices/system", "Directory", "/sys/devices/system", "None"),
    "firmware-path": (FIRMWARE_PATH, "File", FIRMWARE_PATH, "None"),
    "firmware": ("/run/nvidia/driver/lib/firmware", MADE, "/lib/firmware", "None"),
}
MOFED = "/run/mellanox/drivers"
APT = ("/etc/apt/sources.list.d", "/usr/local/share/ca-certificates")
YUM = ("/etc/yum.repos.d", "/etc/pki/ca-trust/extracted/pem")
ZYPPER = ("/etc/zypp/repos.d", "/etc/pki/trust/anchors")
# Where each system keeps its repositories and its certificates.
PACKAGE_FOLDERS = {
    **dict.fromkeys(["ubuntu", "debian"], APT),
    **dict.fromkeys(["rhel", "rhcos", "rocky", "ol", "centos", "amzn"], YUM),
    **dict.fromkeys(["sles", "sl-micro"], ZYPPER),
}
# nvidia-smi alone would load the module itself, before the installer has set its parameters.
WORKS = (
    "lsmod | grep -q '^nvidia ' && status=/run/nvidia/validations/.driver-daemons-status && "
    "{ [ ! -f $status ] || grep -qx Ready $status; } && nvidia-smi"
)
PROBE_TIMES = {"periodSeconds": 5, "timeoutSeconds": 60}
STARTUP_TIMES = PROBE_TIMES | {"failureThreshold": 300}
PRIVILEGED = {"privileged": True, "seLinuxOptions": {"level": "s0"}}


def driver_daemon_set(release: str, pool: Pool, driver: Driver, files: DriverFiles) -> Object:
    selector = {COMPONENT_LABEL: COMPONENT, POOL_LABEL: pool.name}
    volumes, mounts = _volumes(pool, driver, files)
    # Two drivers must never load at once, as when a node changes its pool.
    alone = {
        "labelSelector": {"matchLabels": {COMPONENT_LABEL: COMPONENT}},
        "namespaceSelector": {},
        "topologyKey": "kubernetes.io/hostname",
    }
    pod = {
        "priorityClassName": "system-node-critical",
        **driver.pod,
        # With the agent's startup taint on the node, only a driver can get it lifted.
        "tolerations": [{"operator": "Exists"}],
        "nodeSelector": {POOL_LABEL: pool.name},
        "affinity": {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [alone]}
        },
        "serviceAccountName": f"{release}-driver",
        "automountServiceAccountToken": False,
        "hostPID": True,
        "containers": _containers(pool, driver, mounts),
        "volumes": volumes,
    }
    annotations = {
        "kubectl.kubernetes.io/default-container": CONTAINER,
        REVISION_ANNOTATION: pool.revision,
        VERSION_ANNOTATION: pool.version,
    }
    metadata = {"labels": driver.labels | selector, "annotations": driver.annotations | annotations}
    spec = {
        "selector": {"matchLabels": selector},
        "updateStrategy": {"type": "OnDelete"},
        "template": {"metadata": metadata, "spec": pod},
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {
            "name": f"{release}-driver-{pool.name}",
            "labels": selector,
            "annotations": {DIGEST_ANNOTATION: digest(spec)},
        },
        "spec": spec,
    }


def _containers(pool: Pool, driver: Driver, mounts: list[Object]) -> list[Object]:
    switches = {
        "OPEN_KERNEL_MODULES_ENABLED": driver.kernel_module_type == "open",
        "GPU_DIRECT_RDMA_ENABLED": driver.rdma,
        "USE_HOST_MOFED": driver.rdma and driver.host_mofed,
    }
    variables: list[Object] = [
        {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        {"name": "NODE_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}},
        {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"},
        {"name": "KERNEL_MODULE_TYPE", "value": driver.kernel_module_type},
        *({"name": name, "value": "true"} for name, is_on in switches.items() if is_on),
    ]
    given = driver.container
    common = {
        "image": pool.image,
        "imagePullPolicy": given.get("imagePullPolicy", "IfNotPresent"),
        "command": ["nvidia-driver"],
        "env": list({each.get("name"): each for each in variables + given.get("env", [])}.values()),
        "securityContext": PRIVILEGED,
        "volumeMounts": mounts,
    }
    main = {"name": CONTAINER, "args": ["init"], **given, **common}
    main["startupProbe"] = _probe(WORKS, STARTUP_TIMES | given.get("startupProbe", {}))
    for name in given.keys() & {"livenessProbe", "readinessProbe"}:
        main[name] = _probe(WORKS, PROBE_TIMES | given[name])
    if not driver.rdma:
        return [main]
    # It loads nvidia-peermem again whenever a new MOFED driver has unloaded it.
    loaded = "nvidia-driver probe_nvidia_peermem"
    peermem = {
        "name": "nvidia-peermem-ctr",
        "args": ["reload_nvidia_peermem"],
        "startupProbe": _probe(loaded, STARTUP_TIMES),
        "livenessProbe": _probe(loaded, PROBE_TIMES | {"periodSeconds": 30, "failureThreshold": 1}),
    }
    return [main, common | peermem]


def _probe(script: str, times: Object) -> Object:
    return {"exec": {"command": ["sh", "-c", script]}, **times}


def _volumes(pool: Pool, driver: Driver, files: DriverFiles) -> tuple[list[Object], list[Object]]:
    paths = dict(HOST_PATHS)
    if driver.rdma:
        sources = "/usr/src" if driver.host_mofed else f"{MOFED}/usr/src"
        paths["mofed"] = (MOFED, MADE, MOFED, "HostToContainer")
        paths["mofed-sources"] = (sources, MADE, f"{MOFED}/usr/src", "HostToContainer")
    if driver.precompiled and PACKAGE_FOLDERS.get(pool.os_id) == ZYPPER:
        paths["modules"] = ("/lib/modules", "Directory", "/run/host/lib/modules", "None")
    volumes: list[Object] = []
    mounts: list[Object] = []
    for name, (source, kind, target, propagation) in paths.items():
        volumes.append({"name": name, "hostPath": {"path": source, "type": kind}})
        mount = {"name": name, "mountPath": target, "mountPropagation": propagation}
        mounts.append(mount | {"readOnly": name in ("os-release", "modules")})
    repositories, certificates = PACKAGE_FOLDERS.get(pool.os_id, (None, None))
    for name, config_map, folder in (
        ("module-config", driver.module_config, "/drivers"),
        ("repositories", driver.repo_config, repositories),
        ("certificates", driver.cert_config, certificates),
    ):
        if not config_map:
            continue
        if folder is None:
            raise InputError(f"where {pool.os_id} keeps its {name} is not known; build them in")
        volumes.append({"name": name, "configMap": {"name": config_map}})
        # One by one, since the image has files of its own in these folders.
        mounts += [
            {"name": name, "mountPath": f"{folder}/{key}", "subPath": key, "readOnly": True}
            for key in files[config_map]
        ]
    return volumes, mounts
