"""A label repartitions MIG, with the chart's own service account."""

import os

import pytest

from .harness import kubectl, wait_until
from .harness.chart import Release

pytestmark = pytest.mark.skipif(
    os.environ.get("LAB_CONTAINERD") == "1.6", reason="the chart is the same for either runtime"
)

LABEL = "nvidia.com/mig.config"
HALF = "nvidia.com/mig-2g.12gb"
ONE_CUT = [
    {"devices": "all", "mig-enabled": False},
    {"devices": [0], "mig-enabled": True, "mig-devices": {"2g.12gb": 1, "1g.6gb": 2}},
]


def test_a_label_repartitions_mig_and_a_pod_gets_a_slice(cluster):
    def ask_for(name):
        kubectl("label", "--overwrite", "node", cluster.node_name, f"{LABEL}={name}")

    def state():
        return cluster.node()["metadata"]["labels"].get(f"{LABEL}.state")

    manager = {"evict": True, "configs": {"one-cut": ONE_CUT}}
    try:
        with Release(simulate="a30x2", migStrategy="mixed", migManager=manager):
            cluster.wait_for_gpus(2)
            ask_for("one-cut")
            cluster.wait_for_gpus(1, HALF)
            wait_until("the state is success", lambda: state() == "success", explain=state)
            pod = cluster.run_pod(limits={HALF: 1})
            assert pod.exec("nvidia-smi", "-L").count("MIG 2g.12gb") == 1
            container = pod.container_id()

            ask_for("all-2g.12gb")
            cluster.wait_for_gpus(4, HALF)
            assert pod.container_id() == container

            ask_for("all-9g.99gb")
            wait_until("the state is failed", lambda: state() == "failed", explain=state)
            wait_until("an Event says why", lambda: "no such config" in kubectl("get", "events"))
            assert cluster.gpus(HALF).allocatable == 4

            ask_for("all-disabled")
            cluster.wait_for_gpus(2)
            wait_until("the state is success", lambda: state() == "success", explain=state)
            assert pod.name not in kubectl("get", "pods", "--output=name")
    finally:
        kubectl("label", "node", cluster.node_name, f"{LABEL}-", f"{LABEL}.state-")
