"""Runs the agent from the start of its process to the end, and hands the node between two agents.

During a rolling update two agents run on a node. Only the active one writes the state folder or
changes a GPU, and at every moment one of them answers the kubelet:

1. The new agent asks for the lock, before it has read any state.
2. The old agent finishes the DRA calls under way, stops its other work and releases the lock. It
   still answers Allocate and NRI as it last did, and passes DRA calls on to the new agent.
3. The new agent starts as after a restart, registers, and signals that it serves.
4. The old agent closes its sockets, and from then on only answers its probes.

If the new agent ends at any point, the old process takes the lock back and starts afresh. An agent
that is told to stop also goes through steps 2 and 4. It waits between them if another is there.
"""

import asyncio
import contextlib
import logging
import signal

from gpulet import __version__
from gpulet.agent.agent import Agent
from gpulet.config.resolve import Given
from gpulet.store.agent_lock import AgentLock, Flag
from gpulet.system import systemd
from gpulet.system.cpu_weight import raise_cpu_weight
from gpulet.system.tasks import POLL_SECONDS, running, until
from gpulet.system.watchdog import Watchdog

log = logging.getLogger(__name__)

IDLE_CHECK_SECONDS = 1.0
WEIGHT_CHECK_SECONDS = 10
# How long the old agent answers for a new one, with a view of the GPUs that no longer changes.
HANDOVER_SECONDS = 60
STOP_HANDOVER_SECONDS = 10
# The kubelet's start waits for the agent's, but not for a driver that never comes.
BOOT_SECONDS = 90


def run_agent(given: Given) -> None:
    """Until SIGTERM or SIGINT."""
    try:
        asyncio.run(_Process(given).run())
    except ExceptionGroup as errors:
        # Not `except*`: before Python 3.11.4, it wraps what is raised in a new group.
        raise _first(errors) from None


class _Process:
    def __init__(self, given: Given) -> None:
        self._given, self._settings = given, given.without_files()
        self._state_dir = self._settings.state_path
        self._stop = asyncio.Event()
        self._agent: Agent | None = None

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop.set)
        loop.add_signal_handler(signal.SIGINT, self._stop.set)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        jobs = {
            "the watchdog": Watchdog().run,
            "the CPU weight": self._keep_cpu_weight,
            "telling systemd": self._notify_systemd,
        }
        async with running(jobs), asyncio.TaskGroup() as group:
            while lock := await self._become_active():
                self._agent, released = Agent(self._given), asyncio.Event()
                log.info("gpulet %s is starting", __version__)
                group.create_task(self._run_agent(self._agent, lock, released))
                await released.wait()

    def _reload(self) -> None:
        if self._agent:
            self._agent.reload()

    async def _keep_cpu_weight(self) -> None:
        while self._settings.pod_uid:
            await asyncio.sleep(WEIGHT_CHECK_SECONDS)
            raise_cpu_weight(self._settings.pod_uid, self._settings.host_root)

    async def _notify_systemd(self) -> None:
        if systemd.is_awaited():
            await until(lambda: self._agent and self._agent.is_ready_for_kubelet(), BOOT_SECONDS)
            systemd.notify_ready()

    async def _become_active(self) -> AgentLock | None:
        """`None` if the process is to stop. One that has handed over does not ask for the lock."""
        lock, is_new = AgentLock(self._state_dir), self._agent is None
        if is_new and lock.another_has(Flag.ACTIVE):
            log.info("another agent uses %s; asking it to hand over", self._state_dir)
            lock.take(Flag.WAITING)
        while not self._stop.is_set():
            is_asked_for = lock.another_has(Flag.WAITING)
            if (is_new or not is_asked_for) and lock.take(Flag.ACTIVE):
                lock.release(Flag.WAITING)
                if not is_new:
                    log.info("the newer agent has ended, so this one serves the node again")
                return lock
            await asyncio.sleep(POLL_SECONDS)
        lock.close()
        return None

    async def _run_agent(self, agent: Agent, lock: AgentLock, released: asyncio.Event) -> None:
        with contextlib.closing(lock):
            async with agent.answering_probes():
                async with agent.serving():
                    async with agent.managing():
                        await self._stay_active(agent, lock)
                    lock.release(*Flag)
                    agent.hand_over(is_served=lambda: lock.another_has(Flag.SERVING))
                    released.set()
                    await self._wait_for_successor(lock)
                await until(lambda: self._stop.is_set() or self._agent is not agent)

    async def _stay_active(self, agent: Agent, lock: AgentLock) -> None:
        is_announced = False
        while not (self._stop.is_set() or lock.another_has(Flag.WAITING)):
            if not is_announced and agent.is_serving():
                is_announced = lock.take(Flag.SERVING)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), IDLE_CHECK_SECONDS)
        if self._stop.is_set():
            log.info("stopping; running pods keep their GPUs")
        else:
            log.info("a newer agent has started; handing over to it")

    async def _wait_for_successor(self, lock: AgentLock) -> None:
        def is_served() -> bool:
            return lock.another_has(Flag.SERVING)

        await until(lambda: is_served() or self._stop.is_set(), HANDOVER_SECONDS)
        if self._stop.is_set():
            await until(
                lambda: is_served() or not lock.another_has(Flag.PRESENT), STOP_HANDOVER_SECONDS
            )
        elif not is_served():
            log.warning("the newer agent is not ready after %d s; see its log", HANDOVER_SECONDS)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
