"""Runs a container with what an Allocate response names, as the kubelet and containerd would."""

import json
import os
import stat
import time
import uuid

from tests.gpu.harness.host import output_of, run
from tests.gpu.harness.outcomes import seconds_left


class CannotStart(Exception):
    pass


class Runc:
    def __init__(self, image, scratch):
        self._image = image
        self._runc = ["runc", "--root", scratch / "runc"]
        self._flags = []
        if (first := self.run(None, "true")).returncode:
            # runc cannot pivot away from a root that is an initramfs, as in some virtual machines.
            self._flags = ["--no-pivot"]
            if self.run(None, "true").returncode:
                raise CannotStart(output_of(first))

    def run(self, response, *command, seconds=30, env=None):
        """With no response, it has no GPU. The result also has the `seconds` that runc took."""
        name, seconds = f"gpu-test-{uuid.uuid4().hex[:12]}", seconds_left(seconds)
        with self._image.root() as root:
            made = run([*self._runc, "spec", "--bundle", root.parent], 30)
            if made.returncode:
                return made
            path = root.parent / "config.json"
            spec = json.loads(path.read_text())
            _as_for_a_pod(spec, command, self._image.environment | (env or {}))
            if response:
                _add_response(spec, response)
            path.write_text(json.dumps(spec))
            started = time.perf_counter()
            result = run([*self._runc, "run", *self._flags, "--bundle", root.parent, name], seconds)
            result.seconds = time.perf_counter() - started
            run([*self._runc, "delete", "--force", name], 30)  # It is left after a timeout.
        return result


def _as_for_a_pod(spec, command, environment):
    """Where runc's own defaults are stricter than a pod's."""
    spec["root"] = {"path": "root"}
    process = spec["process"]
    process |= {"args": list(map(str, command)), "terminal": False, "rlimits": []}
    process["env"] = [f"{name}={value}" for name, value in environment.items()]
    for kind in ("bounding", "effective", "permitted"):
        process["capabilities"][kind] += ["CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER"]


def _add_response(spec, response):
    """gpulet's own code for OCI specs is not used here, since it could hide a wrong response."""
    kept = [each for each in spec["process"]["env"] if each.partition("=")[0] not in response.envs]
    spec["process"]["env"] = kept + [f"{name}={value}" for name, value in response.envs.items()]
    replaced = {mount.container_path for mount in response.mounts}
    spec["mounts"] = [each for each in spec["mounts"] if each["destination"] not in replaced]
    for mount in sorted(response.mounts, key=lambda each: each.container_path.count("/")):
        paths = {"destination": mount.container_path, "source": os.path.realpath(mount.host_path)}
        options = ["rbind", "rprivate", "ro" if mount.read_only else "rw"]
        spec["mounts"].append(paths | {"type": "bind", "options": options})
    for node in response.devices:
        status = os.stat(node.host_path)
        number = {"type": "c", "major": os.major(status.st_rdev), "minor": os.minor(status.st_rdev)}
        device = {"path": node.container_path, "fileMode": stat.S_IMODE(status.st_mode)}
        spec["linux"].setdefault("devices", []).append(number | device)
        rule = {"allow": True, "access": node.permissions}
        spec["linux"]["resources"]["devices"].append(number | rule)
