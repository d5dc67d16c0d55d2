import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from gpulet.demo.rig import open_rig

# A shell starts a background job with SIGINT ignored, and the programs under test would inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded and untimed",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded and untimed")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def rig():
    """A folder with a running stand-in kubelet, in which a test starts agents."""
    async with open_rig() as rig:
        await rig.kubelet.start()
        yield rig
        assert "Traceback" not in rig.log()


@pytest.fixture
def short_path():
    """Like `tmp_path`, but short enough to hold sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)
