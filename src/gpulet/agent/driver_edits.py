"""Keeps the edits that give a container the driver, and the links behind them, current."""

from pathlib import Path

from msgspec.structs import replace

from gpulet.hardware.machine import Machine
from gpulet.model.edits import ContainerEdits
from gpulet.model.hardware import Driver, Inventory
from gpulet.policy.driver_mounts import plan_driver_mounts
from gpulet.store.driver_links import DriverLinks


class DriverEdits:
    def __init__(self, state_dir: Path, machine: Machine) -> None:
        self._links = DriverLinks(state_dir)
        self._machine = machine
        self._linked: Driver | None = None
        self.edits = ContainerEdits()

    def follow(self, inventory: Inventory) -> Inventory:
        """Returns the inventory, with a problem added if containers cannot be given its driver."""
        try:
            if inventory.driver_problem or inventory.driver is None:
                self._linked = None
                self._links.retire_missing(self._machine.exists_on_host)
            elif inventory.driver != self._linked or not self._links.folder.exists():
                self.edits, wanted = plan_driver_mounts(inventory.driver, str(self._links.folder))
                self._links.update(wanted)
                self._linked = inventory.driver
        except OSError as error:
            problem = f"cannot write to {self._links.folder}: {error.strerror}; make room for it"
            return replace(inventory, driver_problem=inventory.driver_problem or problem)
        return inventory
