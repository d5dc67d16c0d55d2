import os
import signal

import pytest

from tests.mps.node import MpsNode
from tests.support import is_running


@pytest.fixture
def node(short_path):
    node = MpsNode(short_path)
    yield node
    for control in node.root.glob("*/*/pipe/control"):
        pid = node.pid(control.parent.parent.relative_to(node.root))
        if pid and is_running(pid):
            os.kill(pid, signal.SIGKILL)
