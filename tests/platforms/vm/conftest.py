import pytest

from tests.cluster.harness import kubectl, run

from .machine import NODE, delete_pods, on_vm


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == NODE:
            item.add_marker(pytest.mark.timeout(1800))


@pytest.fixture(scope="package", autouse=True)
def _vm():
    """One VM serves every test, and may have been started by hand."""
    if not kubectl("get", "node", NODE, "--ignore-not-found"):
        run("start-vm", timeout_seconds=1500)


@pytest.fixture(autouse=True)
def _clean_up():
    yield
    print("SELinux denied:", on_vm("dmesg --read-clear | grep 'avc.*permissive=0' || true"))
    delete_pods()
