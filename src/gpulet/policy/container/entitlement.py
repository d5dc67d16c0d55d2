"""Turns the kubelet's record of a container into what that container may have."""

from collections.abc import Sequence

from gpulet.config.sections import VENDOR_PREFIX
from gpulet.config.settings import Settings
from gpulet.model.container import Allocation, Container, Supply, Trust
from gpulet.model.hardware import Inventory
from gpulet.model.offers import Holding
from gpulet.model.runtime import RuntimeSetup, is_nvidia_program
from gpulet.policy.delivery import FOR_NVIDIA_RUNTIME, wanted_extras
from gpulet.policy.holdings import Grant, Held, locate


def allocation_of(
    holdings: Sequence[Holding],
    inventory: Inventory,
    settings: Settings,
    *,
    namespace: str,
    runtime: Trust | None,
    grants: Sequence[Grant] = (),
) -> Allocation:
    uuids = {held.uuid for held in locate(holdings, inventory)}
    # A device that the driver does not show just now still belongs to its holder.
    ids = (each.device_id for each in holdings if each.resource.startswith(VENDOR_PREFIX))
    uuids.update(name.partition("::")[0] for name in ids if name.startswith(("GPU-", "MIG-")))
    is_observer = namespace in settings.observer_namespaces
    delegates = is_observer or not FOR_NVIDIA_RUNTIME.isdisjoint(settings.device_list_strategy)
    return Allocation(
        tuple(sorted(uuids)),
        tuple(wanted_extras(settings)),
        is_observer,
        runtime if delegates else None,
        frozenset(
            path
            for grant in grants
            if grant.holdings[0].resource.startswith(VENDOR_PREFIX)
            for path in grant.nodes
        ),
    )


def claimed_by(
    container: Container, namespace: str, held: Sequence[Held], supply: Supply
) -> list[Holding]:
    """The kubelet records no container for a claim. But the runtime has applied its CDI spec by
    now, and a pod cannot ask for device nodes itself."""
    claimed = [each for each in held if each.holding.claim and each.holding.namespace == namespace]
    # Beside GPUs that have nodes, one that has none is lost, and is in no container.
    parts = ([part for part in supply.parts if part.nodes] or supply.parts) if claimed else ()
    present = {
        part.uuid
        for part in parts
        if all(node.container_path in container.nodes for node in part.nodes)
    }
    return [each.holding for each in claimed if each.uuid in present]


def nvidia_runtime_behind(handler: str, setup: RuntimeSetup | None) -> Trust | None:
    """gpulet-runtime does not count: it would add just what the plugin does."""
    if setup is None:
        return None
    programs = [
        program
        for engine in setup.kubelet_engines
        for program in (
            (engine.handlers.get(handler), *engine.hooks.values())
            if handler
            else engine.default_programs
        )
    ]
    names = (path.rpartition("/")[2] for path in programs if path)
    if not any(is_nvidia_program(name) and not name.startswith("gpulet") for name in names):
        return None
    if toolkit := setup.toolkit:
        return Trust(toolkit.accepts_envvar_when_unprivileged, toolkit.accepts_volume_mounts)
    return Trust(variable_when_unprivileged=True, volume_mounts=False)
