"""Knows whether each MPS resource's control daemon is up."""

from gpulet.agent.machine import real_host
from gpulet.agent.provisioner import Situation
from gpulet.hardware.mps import CONTROL_PROGRAM, daemon_problem
from gpulet.model.offers import Plan
from gpulet.policy.delivery import mps_mounts, plan_mps


async def mps_problems(situation: Situation, plan: Plan) -> dict[str, str | None]:
    """By resource."""
    settings, driver = situation.settings, situation.inventory.driver
    problems: dict[str, str | None] = {}
    for daemon in plan_mps(plan.offers, settings).daemons:
        program = driver and driver.files.programs.get(CONTROL_PROGRAM)
        seen = program and situation.machine.seen(program)
        if seen:
            pipe_dir = real_host(settings).seen(mps_mounts(daemon.resource, settings)[0].host_path)
            wanted = None if settings.gke else daemon
            problems[daemon.resource] = await daemon_problem(seen, pipe_dir, wanted)
        else:
            problems[daemon.resource] = f"the driver has no {CONTROL_PROGRAM}; install it"
    return problems
