"""What must hold at every moment, and what must hold once the faults are over."""

import contextlib
import itertools
import os
import re

from gpulet.config.resolve import Given
from gpulet.errors import GpuletError
from gpulet.hardware.monitor import Monitor
from gpulet.policy.offers import build_plan
from gpulet.sim.capabilities import mig_minors
from tests.soak.world import NODE, Violation
from tests.support import node_paths

DRIVER_LABEL = "nvidia.com/cuda.driver-version.full"
MINORS = mig_minors(range(4))


def opened_by(reply):
    """By the minor number of each GPU, the MIG instances on it. None at all is the whole GPU."""
    paths = " ".join(node_paths(reply))
    opened = {minor: set() for minor in re.findall(r"/dev/nvidia(\d+)", paths)}
    for number in re.findall(r"/nvidia-cap(\d+)", paths):
        minor, instance = re.search(rf"^gpu(\d+)/(gi\d+)/\S+ {number}$", MINORS, re.M).groups()
        opened[minor].add(instance)
    return opened


def check_owners(world, opened):
    """`opened` has what each live pod's reply opens. Only replicas may open the same thing."""
    pods = world.kubelet.pods
    for one, other in itertools.combinations(opened, 2):
        ids = pods[one].device_ids + pods[other].device_ids
        for minor in opened[one].keys() & opened[other].keys():
            mine, theirs = opened[one][minor], opened[other][minor]
            if (mine & theirs or not mine or not theirs) and not all("::" in i for i in ids):
                raise Violation(f"{one} and {other} both own /dev/nvidia{minor}, as {ids}")


def forgotten_faults(world):
    return [
        f"GPU {world.gpus.index(gpu)} is on offer, though {world.condemned[gpu]} is stored"
        for gpu in world.gpus_on_offer() & world.condemned.keys()
    ]


async def check_remembered(world, gpu):
    """The listings do not tell, if something else withholds the GPU too."""
    with contextlib.suppress(GpuletError):
        if any(
            each.uuid == gpu and not each.health.fault for each in (await world.rig.status()).gpus
        ):
            raise Violation(
                f"GPU {world.gpus.index(gpu)} has no fault, though {world.condemned[gpu]} is stored"
            )


def check_log(world):
    if found := re.search(r"Traceback.*\n(?: .*\n)*.*", world.rig.log()):
        raise Violation(f"the agent logged a {found[0]}")


async def offers_of_a_fresh_look(world):
    """The IDs of each resource, from the hardware and the config with no history behind them."""
    inventory = await Monitor(world.node.machine).first_inventory()
    plan = build_plan(inventory, Given().with_file(world.config_file))
    return {
        offer.resource: {i for device in offer.devices for i in offer.ids_of(device)}
        for offer in plan.offers
    }


async def unsettled(world, expected):
    """Why the node has not converged yet. A GPU on which a pod runs may stay withheld."""
    kubelet = world.kubelet
    busy = {world.gpu_of(i) for pod in kubelet.pods.values() for i in pod.device_ids}
    for resource in expected.keys() | kubelet.channels.keys():
        ids, healthy = expected.get(resource, set()), set(kubelet.healthy(resource))
        if wrong := ids ^ {device.ID for device in kubelet.devices.get(resource, ())}:
            return f"the listing of {resource} is wrong about {sorted(wrong)}"
        if withheld := [i for i in ids - healthy if world.gpu_of(i) not in busy]:
            return f"{resource} withholds {sorted(withheld)}"
    try:
        status = await world.rig.status()
    except GpuletError as error:
        return str(error)
    if problems := [*status.problems, *filter(None, [status.config.problem])]:
        return f"the status says {problems}"
    version = world.node.state().driver.version
    if not status.driver or status.driver.version != version:
        return f"the agent has the driver {status.driver}, not {version}"
    if world.api_server.get(NODE)["metadata"].get("labels", {}).get(DRIVER_LABEL) != version:
        return f"the Node lacks the label {DRIVER_LABEL}={version}"
    if (condition := world.api_server.conditions(NODE).get("GPUHealthy", {})).get(
        "status"
    ) != "True":
        return f"the Node's condition is {condition}"
    for name, pod in kubelet.pods.items():
        if gone := [m.host_path for m in pod.reply.mounts if not os.path.exists(m.host_path)]:
            return f"{name} cannot restart, since these mount sources are missing: {gone}"
    return None
