"""Tests for a machine with a real GPU. Only tests/gpu/run starts them; see docs/gpu-test.md."""

import os

if "GPU_TEST_SCRATCH" in os.environ:
    from tests.gpu.harness.fixtures import *  # noqa: F403
    from tests.gpu.harness.report import *  # noqa: F403
else:
    collect_ignore_glob = ["test_*.py"]
