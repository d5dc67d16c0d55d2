"""One simulated node, and everything around its agent."""

import asyncio
import collections
import contextlib
import json
import time
from datetime import UTC, datetime

from gpulet.agent.control import GpuCommand, send_command
from gpulet.errors import GpuletError
from gpulet.sim.catalogue import load_profile
from gpulet.store.health import FILE, Ledger
from gpulet.store.records import DamagedRecord, read_record
from gpulet.system.files import write_file
from tests.soak.kubelet import CheckpointingKubelet

PROFILE, NODE = "a100-mig", "nodes/gpu-1"
FIRST_CONFIG = {"flags": {"migStrategy": "mixed"}}
# The default of 20 s is a wait on purpose, and would be most of the time that is measured.
PROBATION_SECONDS = 1


class Violation(Exception):
    pass


class World:
    def __init__(self, rig, api_server):
        self.rig, self.node, self.api_server = rig, rig.node, api_server
        self.kubelet = rig.kubelet = CheckpointingKubelet(rig.folder)
        self.config_file = rig.folder / "config.yaml"
        self.config = FIRST_CONFIG
        """The last good one."""
        self.steps = []
        self.counts = collections.Counter()
        self.locks = collections.defaultdict(asyncio.Lock)
        """By what a fault acts on, so that each thing has one fault at a time."""
        self.condemned = {}
        """The stored fault of each GPU, until an operator begins to mend it."""
        self.killed_at = self.config_was_bad_at = 0.0
        self._gpu_by_device = {}
        self._killed = None

        self.node.boot(load_profile(PROFILE))
        self.gpus = [gpu.uuid for gpu in self.node.state().profile.gpus]
        self.learn_mig_devices()
        self.write_config(self.config)
        api_server.put(NODE)

    def note(self, text):
        self.steps.append(self.timed(text))

    def timed(self, text):
        """By the clock of the agent's log."""
        return f"{datetime.now(UTC):%H:%M:%S.%f}"[:-3] + f" {text}"

    @property
    def agent(self):
        return self.rig.agents[-1]

    async def run_agents(self):
        """As a DaemonSet does. An agent may end by itself only for a bad config at its start."""
        variables = {
            "NODE_NAME": NODE.removeprefix("nodes/"),
            "KUBECONFIG": self.api_server.kubeconfig,
            "GPULET_PROBATION_SECONDS": str(PROBATION_SECONDS),
        }
        arguments = ("--simulate", PROFILE, "--config-file", str(self.config_file))
        while True:
            async with self.locks["start of an agent"]:
                started_at, agent = (
                    time.monotonic(),
                    self.rig.start_agent(*arguments, env=variables),
                )
            while agent.poll() is None:
                await asyncio.sleep(0.05)
            was_refused = agent.returncode == 2 and self.config_was_bad_at > started_at
            if agent is not self._killed and not was_refused:
                raise Violation(f"the agent ended by itself, with status {agent.returncode}")
            await asyncio.sleep(1 if was_refused else 0)

    async def kill_agent(self, signal, down_seconds):
        async with self.locks["start of an agent"]:
            self.note(f"{signal.name} to the agent, which stays down for {down_seconds} s")
            self._killed = self.agent
            self._killed.send_signal(signal)
            self.killed_at = float("inf")
            await self.until(lambda: self._killed.poll() is not None, "the agent to end", 15)
            self.killed_at = time.monotonic()
            await asyncio.sleep(down_seconds)

    def write_config(self, config):
        text = config if isinstance(config, str) else json.dumps(config)
        write_file(self.config_file, text.encode(), durable=False)

    def learn_mig_devices(self):
        state = self.node.state()
        for gpu in self.gpus:
            for instance in state.instances(gpu) or ():
                self._gpu_by_device |= {device.uuid: gpu for device in instance.devices}

    def gpu_of(self, device_id):
        uuid = device_id.partition("::")[0]
        return self._gpu_by_device.get(uuid, uuid)

    def gpus_on_offer(self):
        listed = (i for resource in self.kubelet.devices for i in self.kubelet.healthy(resource))
        return set(map(self.gpu_of, listed))

    def stored(self, gpu):
        """What the health file has on it, if that can be read between two saves."""
        with contextlib.suppress(DamagedRecord):
            ledger = read_record(self.rig.state_dir / FILE, Ledger)
            return ledger and ledger.gpus.get(gpu)

    async def command(self, action, gpu):
        with contextlib.suppress(GpuletError):
            await asyncio.to_thread(send_command, self.rig.state_dir, GpuCommand(action, gpu))

    async def until(self, condition, what, seconds=90, nudge=None):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                raise Violation(f"waited {seconds} s for {what}")
            if nudge:
                await nudge()
            await asyncio.sleep(0.3 if nudge else 0.05)
