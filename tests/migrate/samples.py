"""Inputs for gpulet migrate, and readers of what it prints."""

import re
from pathlib import Path

from tests.doctor.manifests import container, meta, variables

FOLDER = Path(__file__).parent
PLUGIN_VALUES = FOLDER / "plugin-values.yaml"
OPERATOR_VALUES = FOLDER / "operator-values.yaml"
SLICED = "sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 2}]}}\n"


def policy(name="policy", state="ready", **spec):
    return {
        "apiVersion": "nvidia.com/v1",
        "kind": "ClusterPolicy",
        "metadata": {"name": name},
        "spec": spec,
        "status": {"namespace": "nvidia", "state": state},
    }


def config_map(name, data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta(name, "nvidia"), "data": data}


def daemon_set(name="plugin", args=(), env=None, **pod):
    """As the plugin's chart makes it, with the ConfigMap `files` read by a sidecar."""
    sidecar = container(
        "sidecar",
        env=variables(CONFIG_FILE_SRCDIR="/available", DEFAULT_CONFIG="sliced"),
        volumeMounts=[{"name": "available", "mountPath": "/available"}],
    )
    given = {"NVIDIA_VISIBLE_DEVICES": "all", "CONFIG_FILE": "/config/chosen", **(env or {})}
    main = container("nvidia-device-plugin-ctr", args=list(args), env=variables(**given))
    volumes = [{"name": "available", "configMap": {"name": "files"}}]
    spec = {"containers": [sidecar, main], "volumes": volumes, **pod}
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": meta(name, "nvidia"),
        "spec": {"template": {"spec": spec}},
    }


def listed(*objects):
    return {"apiVersion": "v1", "kind": "List", "items": list(objects)}


def section(report, heading):
    return next((part for part in report.split("\n\n") if part.startswith(heading)), "")


def entries(report, heading):
    return [" ".join(each.split()) for each in section(report, heading).split("\n  - ")[1:]]


def commands(report, heading):
    return re.findall(r"^ {7}(\S.*)", section(report, heading), re.MULTILINE)
