"""Keeps an inventory of the node current, whatever the driver does."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable

from msgspec.structs import replace

from gpulet.hardware import kernel
from gpulet.hardware.device_nodes import DeviceNodes, NodeUnavailable
from gpulet.hardware.driver.installation import Installation
from gpulet.hardware.driver.search import DriverSearch
from gpulet.hardware.driver.tegra import integrated_gpu
from gpulet.hardware.extras import ExtrasSearch
from gpulet.hardware.machine import DriverUnavailable, Machine
from gpulet.hardware.mig_nodes import MigNodes
from gpulet.hardware.nvml.client import WorkerLost, Workers
from gpulet.hardware.nvml.messages import Open, Opened
from gpulet.hardware.pci import Bus, BusScan
from gpulet.hardware.revisions import file_revision
from gpulet.hardware.survey import Findings, Survey, Timing
from gpulet.model.hardware import Driver, Gpu, Inventory, XidEvent
from gpulet.model.health import Observation
from gpulet.system.logs import Notice
from gpulet.system.tasks import Alarm, off_loop

log = logging.getLogger(__name__)

# Display adapters in DGX stations, too small to compute on.
DISPLAY_MODELS = ("DGX Display", "NVIDIA DGX Display")
DEFAULT_TIMING = Timing()


class Monitor:
    """With `repair` it also loads nvidia-uvm and creates missing device nodes."""

    def __init__(
        self,
        machine: Machine,
        on_xid: Callable[[XidEvent], None] = lambda _: None,
        *,
        repair: bool = False,
        timing: Timing = DEFAULT_TIMING,
    ) -> None:
        self._machine = machine
        self._repair = repair
        self._timing = timing
        self._alarm = Alarm()
        self._search = DriverSearch(machine)
        self._survey = Survey(Workers(on_xid, on_exit=self._alarm.ring), timing)
        self._nvml_revision: object = None
        self._bus_scan = BusScan(machine)
        self._bus = Bus({}, None)
        self._extras = ExtrasSearch()
        self._mig_nodes = MigNodes(machine)
        self._inventory = Inventory()
        self._blindness = Notice(log)

    async def inventories(self) -> AsyncGenerator[Inventory, None]:
        """One after each poll, whether or not anything changed."""
        try:
            while True:
                culprits = len(self._survey.quarantined)
                try:
                    self._inventory = await self._poll()
                    self._blindness.report(None)
                except DriverUnavailable as problem:
                    self._inventory = self._without_driver(str(problem))
                except WorkerLost as loss:
                    if len(self._survey.quarantined) > culprits:
                        if self._inventory.gpus:
                            yield self._without_nvml(loss)
                        continue  # The other GPUs are waiting for their turn.
                    self._inventory = self._without_nvml(loss)
                yield self._inventory
                await asyncio.sleep(self._timing.poll / 10)  # Paces a worker that keeps dying.
                await self._alarm.sleep(self._timing.poll * 0.9)
        finally:
            self._survey.close()

    async def observations(self) -> AsyncGenerator[Observation, None]:
        async with contextlib.aclosing(self.inventories()) as inventories:
            async for inventory in inventories:
                yield Observation(inventory)

    @property
    def machine(self) -> Machine:
        return self._machine

    def move_to(self, machine: Machine) -> None:
        """Looks for the driver elsewhere from the next poll on."""
        if machine != self._machine:
            self._machine, self._search = machine, DriverSearch(machine)
            self._alarm.ring()

    async def first_inventory(self) -> Inventory:
        inventories = self.inventories()
        try:
            return await anext(inventories)
        finally:
            await inventories.aclose()

    async def _poll(self) -> Inventory:
        try:
            installation, revision = await off_loop(self._find_driver)
        except DriverUnavailable:
            self._nvml_revision = None
            self._survey.let_go()  # An open NVML would keep the old module from being unloaded.
            raise
        if revision != self._nvml_revision:
            self._nvml_revision = revision
            self._survey.let_go()
        elif not self._inventory.has_hardware and not self._expects_driver():
            self._survey.let_go()
            return self._inventory  # Each failed start of NVML would write to the kernel log.
        if installation.nvml:
            findings = await self._survey.take(Open(self._machine.nvml_loader, installation.nvml))
        else:
            findings = Findings(Opened(None, None, 1), [integrated_gpu(self._machine)], {})
        return await off_loop(lambda: self._assemble(installation, findings))

    def _find_driver(self) -> tuple[Installation, object]:
        """Also a value that changes whenever NVML must be loaded afresh."""
        self._bus = self._bus_scan.current()
        installation = self._search.current()
        revision = (
            [(path, file_revision(path)) for path in installation.nvml],
            kernel.module_version(self._machine),
            kernel.bound_addresses(self._machine),
        )
        return installation, revision

    def _assemble(self, installation: Installation, findings: Findings) -> Inventory:
        nodes = DeviceNodes(self._machine, installation, repair=self._repair)
        driver = Driver(
            platform=installation.platform,
            architecture=self._machine.architecture,
            root=installation.root.on_host,
            version=findings.system.driver_version,
            cuda_version=findings.system.cuda_version,
            files=installation.files,
            nodes=nodes.shared(),
            extras=self._extras.current(nodes, (installation.root, self._machine.host)),
        )
        known = {gpu.uuid: gpu for gpu in self._inventory.gpus}
        answering, silent = {}, dict(findings.silent)
        for gpu in findings.gpus:
            if gpu.model not in DISPLAY_MODELS:
                try:
                    answering[gpu.uuid] = self._complete(gpu, nodes, known.get(gpu.uuid))
                except NodeUnavailable as problem:
                    silent[gpu.index] = str(problem)
        unreachable = {
            uuid: silent.pop(gpu.index, "the driver no longer lists it")
            for uuid, gpu in known.items()
            if uuid not in answering
        }
        gpus = tuple(sorted((known | answering).values(), key=lambda gpu: gpu.index))
        return Inventory(driver, gpus, unreachable, unidentified=silent, vgpu=self._bus.vgpu)

    def _complete(self, gpu: Gpu, nodes: DeviceNodes, earlier: Gpu | None) -> Gpu:
        return replace(
            gpu,
            nodes=nodes.of_gpu(gpu),
            numa_node=kernel.numa_node(self._machine, gpu.pci_address) if gpu.pci_address else None,
            pci_class=self._bus.classes.get(gpu.pci_address or ""),
            mig=self._mig_nodes.complete(gpu, nodes),
            # The wires to a lost peer are still there.
            links=(earlier.links if earlier else {}) | gpu.links,
        )

    def _without_driver(self, problem: str) -> Inventory:
        return replace(
            self._inventory,
            driver_problem=problem,
            has_hardware=self._expects_driver(),
            vgpu=self._bus.vgpu,
        )

    def _without_nvml(self, loss: WorkerLost) -> Inventory:
        """GPUs that worked are not blamed for the monitor's trouble, save those that caused it."""
        if not self._inventory.gpus:
            return self._without_driver(f"{loss}; check `nvidia-smi` on the host, or reboot")
        self._blindness.report(f"{loss}; starting a new NVML worker")
        culprits = self._survey.quarantined
        blamed = {g.uuid: culprits[g.index] for g in self._inventory.gpus if g.index in culprits}
        self._inventory = replace(self._inventory, unreachable=self._inventory.unreachable | blamed)
        return self._inventory

    def _expects_driver(self) -> bool:
        """Whether there is any sign of a GPU on this node, or an operator's word for one."""
        machine = self._machine
        signs = ("dev/dxg", "dev/nvidiactl", "etc/nv_tegra_release")
        return bool(
            self._inventory.gpus
            or self._bus.has_gpu
            or (machine.driver_root and machine.driver_root.on_host != "/")
            or any(map(machine.host.resolve, signs))
        )
