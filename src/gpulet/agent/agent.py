"""Carries each change of the hardware through the rules to the kubelet."""

import asyncio
import contextlib
import functools
import logging
import signal
from http import HTTPStatus
from pathlib import Path

import msgspec

from gpulet import __version__
from gpulet.agent import http
from gpulet.agent.control import control_socket
from gpulet.agent.driver_edits import DriverEdits
from gpulet.config.settings import Settings
from gpulet.errors import GpuletError
from gpulet.hardware.machine import Machine
from gpulet.hardware.monitor import Monitor
from gpulet.kubelet.plugin import KubeletSockets
from gpulet.kubelet.plugins import Plugins
from gpulet.model.hardware import Inventory, XidEvent
from gpulet.model.status import Status
from gpulet.policy import xids
from gpulet.policy.offers import build_offers
from gpulet.policy.status import build_status, driver_notice, unhealthy_gpus
from gpulet.system.logs import Notice, printable
from gpulet.system.tasks import off_loop, supervise

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, settings: Settings, machine: Machine) -> None:
        self._settings = settings
        self._machine = machine
        self._state_dir = Path(settings.state_dir).absolute()
        self._http_address = http.parse_address(settings.http_address)
        self._plugins = Plugins(
            KubeletSockets(
                Path(settings.kubelet_socket).absolute(),
                Path(settings.pod_resources_socket).absolute(),
            )
        )
        self._driver_edits = DriverEdits(self._state_dir, machine)
        self._inventory = Inventory()
        self._fatal_xids: dict[str, int] = {}
        self._unhealthy: dict[str, str] = {}
        self._driver_notice = Notice(log)

    async def run(self) -> None:
        """Until SIGTERM or SIGINT."""
        log.info("gpulet %s is starting", __version__)
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        probes = {"/healthz": lambda: http.Response(b"ok\n"), "/readyz": self._readyz}
        commands = {"/status": self._status_json}
        jobs = {
            "the hardware monitor": self._follow_hardware,
            "the device plugins": self._plugins.run,
            "the HTTP server": lambda: http.serve_tcp(*self._http_address, probes),
            "the control socket": lambda: http.serve_unix(
                control_socket(self._state_dir), commands
            ),
        }
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(supervise(*job)) for job in jobs.items()]
                await stop.wait()
                log.info("stopping; running pods keep their GPUs")
                for task in tasks:
                    task.cancel()
        except* GpuletError as errors:
            raise errors.exceptions[0] from None

    def status(self) -> Status:
        return build_status(self._inventory, self._unhealthy, self._plugins.statuses())

    async def _follow_hardware(self) -> None:
        monitor = Monitor(self._machine, self._on_xid, repair=True)
        async with contextlib.aclosing(monitor.inventories()) as inventories:
            async for found in inventories:
                # Mount sources must be in place before any reply can name them.
                inventory = await off_loop(functools.partial(self._driver_edits.follow, found))
                if inventory.driver_problem and self._must_start_at_once():
                    raise GpuletError(inventory.driver_problem)
                if inventory != self._inventory:
                    self._announce(inventory)
                    self._inventory = inventory
                    self._publish()

    def _must_start_at_once(self) -> bool:
        return self._settings.fail_on_init_error and self._inventory.driver is None

    def _on_xid(self, event: XidEvent) -> None:
        if xids.is_fatal(event.code) and event.uuid not in self._fatal_xids:
            self._fatal_xids[event.uuid] = event.code
            self._publish()

    def _publish(self) -> None:
        earlier, unhealthy = self._unhealthy, unhealthy_gpus(self._inventory, self._fatal_xids)
        self._unhealthy = unhealthy
        self._plugins.publish(build_offers(self._inventory, unhealthy, self._driver_edits.edits))
        for gpu in self._inventory.gpus:
            reason = unhealthy.get(gpu.uuid)
            if reason != earlier.get(gpu.uuid) and not self._inventory.driver_problem:
                if reason:
                    log.warning("GPU %d (%s) is unhealthy: %s", gpu.index, gpu.uuid, reason)
                else:
                    log.info("GPU %d (%s) is healthy again", gpu.index, gpu.uuid)

    def _announce(self, inventory: Inventory) -> None:
        level = logging.WARNING if inventory.has_hardware else logging.INFO
        self._driver_notice.report(driver_notice(inventory), level)
        driver, earlier = inventory.driver, self._inventory
        is_back = earlier.driver_problem and not inventory.driver_problem
        if driver and (driver != earlier.driver or is_back):
            name = driver.version or driver.platform
            log.info("found driver %s under %s; GPUs: %d", name, driver.root, len(inventory.gpus))
        for index, reason in inventory.unidentified.items() - earlier.unidentified.items():
            log.warning("GPU %d is left out: %s", index, reason)

    def _readyz(self) -> http.Response:
        status = self.status()
        code = HTTPStatus.OK if status.ready else HTTPStatus.SERVICE_UNAVAILABLE
        return http.Response(f"{printable(status.summary)}\n".encode(), code)

    def _status_json(self) -> http.Response:
        return http.Response(msgspec.json.encode(self.status()), content_type="application/json")
