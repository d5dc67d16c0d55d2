from argparse import Namespace

from gpulet.cli.parser import settings_of
from gpulet.hardware.machine import real_machine
from gpulet.mps.program import run_until_stopped
from gpulet.system.cpu_weight import raise_cpu_weight
from gpulet.system.logs import log_to_stderr


def run(call: Namespace) -> int:
    settings = settings_of(call)
    state_dir = settings.state_path
    if settings.simulate is None:
        machine = real_machine(settings)
    else:
        from gpulet.sim.node import SimulatedNode

        machine = SimulatedNode(state_dir).machine  # The agent boots it.
    log_to_stderr()
    if settings.pod_uid:  # The agent takes a daemon that is too slow to answer for dead.
        raise_cpu_weight(settings.pod_uid, settings.host_root)
    run_until_stopped(machine, state_dir)
    return 0
