import pytest

from tests.doctor.node.host import Host


@pytest.fixture
def boot(short_path):
    hosts = []

    def boot(profile="t4x4"):
        hosts.append(Host(short_path / str(len(hosts)), profile))
        return hosts[-1]

    yield boot
    for host in hosts:
        for listener in host.sockets.values():
            listener.close()


@pytest.fixture
def stack(boot):
    """A node on which NVIDIA's plugin and toolkit give no cause for a finding."""
    host = boot()
    host.with_toolkit()
    host.with_nvidia_plugin()
    host.only()
    return host


@pytest.fixture
def ours(boot):
    """One on which gpulet gives none."""
    host = boot()
    host.with_gpulet()
    host.only()
    return host
