"""gpulet on arm64's own Python, wheels and C library, under QEMU's emulation of a process."""

import json

import pytest

from tests.cluster.harness import run

pytestmark = pytest.mark.timeout(600)


def python(*arguments):
    return run("on-arm", "python3", *arguments, timeout_seconds=590)


def test_the_machine_is_arm():
    assert python("-c", "import platform; print(platform.machine())") == "aarch64\n"


def test_the_demo_runs_to_its_end():
    story = python("-m", "gpulet", "demo")
    assert "/usr/lib/aarch64-linux-gnu/libcuda.so.1" in story
    assert "Next: `gpulet agent" in story


def test_arms_loader_finds_the_driver_where_a_pod_gets_it():
    found = json.loads(python("tests/platforms/arm/load_driver.py"))
    assert (found["before"], found["after"]) == ("", "13000\n")
    assert not [path for path in found["paths"] if "x86" in path]
