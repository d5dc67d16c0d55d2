"""A failed GPU costs the node that GPU and nothing more."""

import pytest

from .harness import GpuCounts


@pytest.mark.parametrize("fault", ["xid {gpu} 79", "lose {gpu}"], ids=["fatal-xid", "lost"])
def test_failed_gpu_is_counted_but_not_handed_out(cluster, agent, fault):
    holder = cluster.run_pod(gpus=1)
    (uuid,) = holder.device_ids()
    (failed_node,) = holder.gpu_nodes()
    container = holder.container_id()

    agent.cli("sim", *fault.format(gpu=uuid).split())

    cluster.wait_for_gpus(7)
    assert cluster.gpus() == GpuCounts(allocatable=7, capacity=8)
    assert holder.container_id() == container

    holder.delete()
    healthy_nodes = cluster.run_pod(gpus=7).gpu_nodes()
    assert len(healthy_nodes) == 7
    assert failed_node not in healthy_nodes
