import os

import pytest

from tests.cluster.conftest import agent, cluster, start_agent

__all__ = ["agent", "cluster", "start_agent"]


def pytest_runtest_setup(item):
    """Each folder here needs the lab of the platform that it is named after."""
    platform = os.environ.get("LAB_PLATFORM", "").replace("-", "_").replace(".", "_")
    if item.path.parent.name != platform:
        pytest.skip("needs its platform: run `make test-platforms`")
