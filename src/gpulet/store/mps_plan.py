"""The file through which the agent tells `gpulet mps` what to run."""

import re
from pathlib import Path

import msgspec

from gpulet.errors import GpuletError
from gpulet.model.base import BAD_JSON
from gpulet.model.mps import MpsPlan
from gpulet.system.files import write_file

# Resource names become folders, and UUIDs arguments.
RESOURCE = r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*"
UUID = r"\w[\w-]*"


def plan_file(state_dir: Path) -> Path:
    return state_dir / "mps" / "plan.json"


def write_plan(state_dir: Path, plan: MpsPlan | None) -> None:
    """`None` leaves `gpulet mps` idle."""
    if plan is None:
        plan_file(state_dir).unlink(missing_ok=True)
    else:
        write_file(plan_file(state_dir), msgspec.json.encode(plan))


def read_plan(state_dir: Path) -> MpsPlan | None:
    path = plan_file(state_dir)
    try:
        plan = msgspec.json.decode(path.read_bytes(), type=MpsPlan)
        _check(plan)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, *BAD_JSON) as error:
        raise GpuletError(f"{path}: {error}; restart the agent, which writes it anew") from error
    return plan


def _check(plan: MpsPlan) -> None:
    if not plan.root.startswith("/") or "\0" in plan.root:
        raise ValueError(f"the root {plan.root!r} is not an absolute path")
    for daemon in plan.daemons:
        if not re.fullmatch(RESOURCE, daemon.resource):
            raise ValueError(f"{daemon.resource!r} is not a resource name")
        if not daemon.gpus or not all(re.fullmatch(UUID, gpu.uuid) for gpu in daemon.gpus):
            raise ValueError(f"{daemon.resource} needs one or more GPUs, by UUID")
