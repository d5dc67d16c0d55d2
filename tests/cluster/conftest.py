import os
from contextlib import ExitStack

import pytest

from .harness import Agent, Cluster, added_nodes, fresh_state_dir


@pytest.fixture(scope="session", autouse=True)
def _require_lab():
    if "LAB_DIR" in os.environ:
        return
    reason = "needs the lab: run `make test-cluster`"
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def add_nodes():
    """Adds that many nodes to the cluster, until the end of the test."""
    with ExitStack() as stack:
        yield lambda count: stack.enter_context(added_nodes(count))


@pytest.fixture
def start_agent(cluster):
    """Starts an agent without waiting for it. The agents of one test share a state folder."""
    state_dir = fresh_state_dir()
    with ExitStack() as agents:

        def start(*arguments, **options):
            return agents.enter_context(Agent(state_dir, *arguments, **options))

        yield start


@pytest.fixture
def agent(cluster, start_agent):
    """An agent whose eight H100s are allocatable."""
    agent = start_agent()
    agent.wait_until_ready()
    cluster.wait_for_gpus(8)
    return agent
