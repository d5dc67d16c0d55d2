"""Tells `gpulet mps` what to run, and finds out which GPUs its daemons serve."""

import contextlib

from gpulet.agent.provisioner import Situation
from gpulet.hardware.machine import real_host
from gpulet.hardware.mps import CONTROL_PROGRAM, gpu_problems
from gpulet.model.mps import MpsPlan
from gpulet.policy.delivery import mps_mounts
from gpulet.store.mps_plan import write_plan
from gpulet.system.tasks import off_loop


async def hand_over(situation: Situation, plan: MpsPlan) -> None:
    """On GKE the daemon is the node's own. A plan that cannot be written shows as a daemon down."""
    if not situation.settings.gke:
        with contextlib.suppress(OSError):
            await off_loop(lambda: write_plan(situation.settings.state_path, plan))


async def mps_problems(situation: Situation, plan: MpsPlan) -> dict[str, str | None]:
    """For each device of the plan, by UUID."""
    settings, driver = situation.settings, situation.inventory.driver
    problems: dict[str, str | None] = {}
    for daemon in plan.daemons:
        program = driver and driver.files.programs.get(CONTROL_PROGRAM)
        if seen := program and situation.machine.seen(program):
            pipe_dir = real_host(settings).seen(mps_mounts(daemon.resource, settings)[0].host_path)
            problems |= await gpu_problems(seen, pipe_dir, daemon)
        else:
            missing = f"the driver has no {CONTROL_PROGRAM}; install it"
            problems |= {gpu.uuid: missing for gpu in daemon.gpus}
    return problems
