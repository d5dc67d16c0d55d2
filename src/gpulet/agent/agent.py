"""Carries each change of the hardware, the config or the pods through the rules to the kubelet."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path

import msgspec

from gpulet import __version__
from gpulet.agent import http
from gpulet.agent.config_source import ConfigSource
from gpulet.agent.control import control_socket
from gpulet.agent.holders import Holders
from gpulet.agent.journal import Journal
from gpulet.agent.machine import machine_for, read_runtime
from gpulet.agent.mps_watch import mps_problems
from gpulet.agent.node_report import NodeReport
from gpulet.agent.provisioner import Provision, Provisioner, Situation
from gpulet.config.resolve import Given
from gpulet.config.settings import Settings
from gpulet.errors import GpuletError, InputError
from gpulet.hardware.machine import real_machine
from gpulet.hardware.monitor import Monitor
from gpulet.kubelet.plugin import KubeletSockets
from gpulet.kubelet.plugins import Plugins
from gpulet.model.cluster import Event
from gpulet.model.hardware import Inventory, XidEvent
from gpulet.model.offers import Offer
from gpulet.model.status import PluginState, Status
from gpulet.policy import xids
from gpulet.policy.delivery import FOR_NVIDIA_RUNTIME
from gpulet.policy.holdings import locate, outdated
from gpulet.policy.offers import build_plan
from gpulet.policy.status import build_status, unhealthy_gpus
from gpulet.policy.withholding import Obstacles, reshaped_gpus, withhold
from gpulet.system.logs import printable
from gpulet.system.tasks import Alarm, off_loop, supervise

log = logging.getLogger(__name__)

# How long an admission that was under way when its ID was withdrawn may take to be recorded.
ADMISSION_SECONDS = 0.3
MPS_CHECK_SECONDS = 5


class Agent:
    def __init__(self, given: Given) -> None:
        self._changed, self._replanned = Alarm(), Alarm()
        self._config = ConfigSource(
            given,
            vet=self._vet,
            on_change=self._changed.ring,
            on_refusal=lambda message: self._report.record(Event("InvalidConfig", message)),
        )
        settings = self._config.settings
        self._state_dir = Path(settings.state_dir).absolute()
        self._http_address = http.parse_address(settings.http_address)
        sockets = KubeletSockets(
            Path(settings.kubelet_socket).absolute(),
            Path(settings.pod_resources_socket).absolute(),
        )
        self._machine = machine_for(settings, self._state_dir)
        self._plugins = Plugins(sockets)
        self._holders = Holders(sockets, on_change=self._on_holdings)
        self._report = NodeReport(settings, self._config.on_node)
        self._provisioner = Provisioner(self._state_dir)
        self._journal = Journal()

        self._latest_inventory: Inventory | None = None
        self._situation = Situation(self._machine, Inventory(), settings, has_nvidia_runtime=False)
        self._provision = Provision()
        self._offers: tuple[Offer, ...] = ()
        self._fatal_xids: dict[str, int] = {}
        self._changing: set[str] = set()
        self._mps: dict[str, str | None] = {}

    async def run(self) -> None:
        """Until SIGTERM or SIGINT."""
        log.info("gpulet %s is starting", __version__)
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, stop.set)
        loop.add_signal_handler(signal.SIGHUP, self._config.reload)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(supervise(*job)) for job in self._jobs().items()]
                await stop.wait()
                log.info("stopping; running pods keep their GPUs")
                for task in tasks:
                    task.cancel()
        except* GpuletError as errors:
            raise errors.exceptions[0] from None

    def _jobs(self) -> dict[str, Callable[[], Awaitable[None]]]:
        probes = {"/healthz": lambda: http.Response(b"ok\n"), "/readyz": self._readyz}
        commands = {"/status": self._status_json}
        client = self._report.client
        return {
            "the hardware monitor": self._follow_hardware,
            "the config watch": lambda: self._config.run(has_cluster=client is not None),
            "the pod watch": self._holders.run,
            "the MPS watch": self._follow_mps,
            "provisioning": self._keep_provisioned,
            "the device plugins": self._plugins.run,
            "the HTTP server": lambda: http.serve_tcp(*self._http_address, probes),
            "the control socket": lambda: http.serve_unix(
                control_socket(self._state_dir), commands
            ),
            **({"the Node watch": client.run} if client else {}),
        }

    def status(self) -> Status:
        inventory = self._situation.inventory
        return build_status(
            inventory,
            self._provision.plan,
            self._offers,
            faults=unhealthy_gpus(inventory, self._fatal_xids),
            plugins=self._plugins.statuses(),
            config=self._config.status,
            problem=self._provision.problem,
            cluster_problem=self._report.client.problem if self._report.client else None,
        )

    async def _follow_hardware(self) -> None:
        while True:
            monitor = Monitor(self._machine, self._on_xid, repair=True)
            async with contextlib.aclosing(monitor.inventories()) as inventories:
                async for inventory in inventories:
                    settings = self._config.settings
                    if not settings.simulate and real_machine(settings) != self._machine:
                        self._machine = real_machine(settings)
                        break  # A reload has moved the driver.
                    is_first = self._latest_inventory is None
                    if is_first and inventory.driver_problem and settings.fail_on_init_error:
                        raise GpuletError(inventory.driver_problem)
                    self._journal.inventory(inventory)
                    self._latest_inventory = inventory
                    self._changed.ring()

    async def _keep_provisioned(self) -> None:
        await self._holders.refresh()
        while True:
            await self._changed.sleep(None)
            if self._latest_inventory and self._config.status.loaded:
                await self._provide(self._latest_inventory, self._config.settings)

    async def _provide(self, inventory: Inventory, settings: Settings) -> None:
        def provide() -> tuple[Situation, Provision]:
            matters = not FOR_NVIDIA_RUNTIME.isdisjoint(settings.device_list_strategy)
            has_runtime = matters and read_runtime(settings).has_nvidia_runtime
            situation = Situation(self._machine, inventory, settings, has_runtime)
            return situation, self._provisioner.provide(situation)

        earlier = self._provision
        self._situation, self._provision = await off_loop(provide)
        plan = self._provision.plan
        if plan != earlier.plan:
            self._replanned.ring()
        self._changing |= reshaped_gpus(earlier.plan.offers, plan.offers)
        self._journal.plan(plan, settings.notes, self._provision.problem)
        self._publish()
        self._report.describe(self._situation, plan)
        if self._changing:
            await asyncio.sleep(ADMISSION_SECONDS)
            await self._holders.refresh()
            self._changing.clear()
            self._publish()

    async def _follow_mps(self) -> None:
        while True:
            is_down = any(self._mps.values())
            await self._replanned.sleep(MPS_CHECK_SECONDS / (3 if is_down else 1))
            problems = await mps_problems(self._situation, self._provision.plan)
            if problems != self._mps:
                self._mps = problems
                self._publish()

    def _vet(self, settings: Settings) -> None:
        if errors := build_plan(self._situation.inventory, settings).errors:
            raise InputError(errors[0])

    def _on_xid(self, event: XidEvent) -> None:
        if xids.is_fatal(event.code) and event.uuid not in self._fatal_xids:
            self._fatal_xids[event.uuid] = event.code
            self._publish()

    def _on_holdings(self) -> None:
        self._publish()
        if self._holders.eager:
            # Listing makes the kubelet forget finished pods; this makes it write that down.
            self._plugins.repeat_listings()

    def _publish(self) -> None:
        inventory, planned = self._situation.inventory, self._provision.plan.offers
        obstacles = Obstacles(
            node=self._provision.problem,
            faults=unhealthy_gpus(inventory, self._fatal_xids),
            outdated=outdated(locate(self._holders.holdings, inventory), planned),
            changing=self._changing,
            mps=self._mps,
        )
        self._offers = withhold(planned, obstacles)
        self._plugins.publish(self._offers)
        self._holders.set_eager(bool(obstacles.outdated))
        if not (inventory.driver_problem or obstacles.node):
            self._journal.offers(self._offers)
        serving = frozenset(
            plugin.name
            for plugin in self._plugins.statuses()
            if plugin.state is PluginState.REGISTERED and plugin.healthy
        )
        self._report.lift_taint(self._config.settings.startup_taint, serving)

    def _readyz(self) -> http.Response:
        status = self.status()
        code = HTTPStatus.OK if status.ready else HTTPStatus.SERVICE_UNAVAILABLE
        return http.Response(f"{printable(status.summary)}\n".encode(), code)

    def _status_json(self) -> http.Response:
        return http.Response(msgspec.json.encode(self.status()), content_type="application/json")
