"""The state folder under the chart's pod, where it is a mount."""

import os
import shutil

import pytest

from .harness import wait_until
from .harness.chart import Release

pytestmark = [
    pytest.mark.timeout(400),
    pytest.mark.skipif(
        os.environ.get("LAB_CONTAINERD") == "1.6", reason="the chart is the same for either runtime"
    ),
]


def test_a_disabled_gpu_stays_out_though_the_state_folder_is_deleted_on_the_host(cluster):
    def is_deleted():
        shutil.rmtree(release.state_dir, ignore_errors=True)  # The agent may be writing to it.
        return not release.state_dir.exists()

    with Release() as release:
        first = release.ready_pod()
        release.cli("gpu", "disable", "3")
        cluster.wait_for_gpus(7)
        wait_until("the folder is gone", is_deleted)
        wait_until("the faults are stored again", (release.state_dir / "health.json").exists)
        release.kubectl("delete", "pod", first)
        release.ready_pod(other_than=first)
        assert [gpu["index"] for gpu in release.status()["gpus"] if not gpu["healthy"]] == [3]
