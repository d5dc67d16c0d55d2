"""The machine as it is without gpulet: its driver, its nvidia-smi, and its own Python."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from gpulet.config.settings import Settings
from gpulet.hardware.driver.search import find_driver
from gpulet.hardware.machine import DriverUnavailable, real_machine
from tests.gpu.harness.nvidia_smi import GPM_COLUMNS, parse_dmon, parse_query
from tests.gpu.harness.references import Look

NVIDIA_SMI_SECONDS = 30
PYTHON_PATHS = "import json, sys; print(json.dumps([sys.executable, sys.prefix, sys.base_prefix]))"


class Host:
    def __init__(self, scratch):
        self.scratch = scratch
        self.driver_root, self.driver = _find_driver()
        self.machine = real_machine(Settings(nvidia_driver_root=self.driver_root))
        # The driver's files alone: their own folder may hold another system's libc.
        self.links = scratch / "driver"
        self.links.mkdir()
        for name, path in (self.driver.files.libraries | self.driver.files.programs).items():
            (self.links / name).symlink_to(path)
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("CUDA_MPS")
        }
        for name in ("PATH", "LD_LIBRARY_PATH"):
            self.environment[name] = ":".join(filter(None, [os.environ.get(name), str(self.links)]))
        python = shutil.which(os.environ.get("GPU_TEST_PYTHON", "python3"))
        assert python, "there is no python3; name the machine's Python in GPU_TEST_PYTHON"
        self.python, *self.python_folders = json.loads(self.run(python, "-c", PYTHON_PATHS).stdout)
        self.first_query = self.nvidia_smi("-q")
        self.system, self.gpus = parse_query(self.first_query)
        assert self.gpus, f"nvidia-smi lists no GPU:\n{self.first_query}"

    def run(self, *command, seconds=NVIDIA_SMI_SECONDS, env=None, stdin=""):
        return run(command, seconds, self.environment | (env or {}), stdin)

    def nvidia_smi(self, *arguments, may_fail=False):
        result = self.run("nvidia-smi", *arguments)
        assert may_fail or not result.returncode, f"nvidia-smi failed: {output_of(result)}"
        return result.stdout

    def query(self, index):
        return parse_query(self.nvidia_smi("-q", "-i", index))[1][0]

    def nvlink(self, index, *arguments):
        """Some drivers fail this command for a GPU that has no NVLink."""
        return self.nvidia_smi("nvlink", *arguments, "-i", index, may_fail=True)

    def look(self, index, gpm=None):
        links = self.nvlink(index, "-s") + self.nvlink(index, "-e")
        return Look(self.query(index), links, gpm or {})

    def dmon(self, index):
        """Takes about three seconds. Drivers that are older than GPM refuse the flag."""
        flag = f"--gpm-metrics={','.join(map(str, GPM_COLUMNS.values()))}"
        return parse_dmon(self.nvidia_smi("dmon", "-i", index, "-c", 4, flag, may_fail=True))


def run(command, seconds, environment=None, stdin=""):
    """A command that takes too long gets the exit status 124, as `timeout` gives it."""
    command = list(map(str, command))
    options = {"env": environment, "capture_output": True, "text": True, "errors": "replace"}
    try:
        return subprocess.run(command, input=stdin, timeout=seconds, **options)
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 124, "", f"no answer in {seconds:.0f} s")


def output_of(result):
    return f"exit status {result.returncode}\n{(result.stdout + result.stderr).strip()[-2000:]}"


def _find_driver():
    """The root that the agent must be told of, if any, and the driver under it.

    A driver that was unpacked into a folder of its own is found from its nvidia-smi.
    """
    roots, problems = [os.environ.get("NVIDIA_DRIVER_ROOT")], []
    if not roots[0] and (program := shutil.which("nvidia-smi")):
        roots += map(str, reversed(Path(program).resolve().parents))
    for root in roots:
        try:
            return root, find_driver(real_machine(Settings(nvidia_driver_root=root)))
        except DriverUnavailable as problem:
            problems.append(problem)
    pytest.fail(f"{problems[0]} (here, with NVIDIA_DRIVER_ROOT)", pytrace=False)
