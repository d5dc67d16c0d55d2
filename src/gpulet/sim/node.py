"""Lays a simulated node out on disk, and does to it what the world does to real ones."""

import contextlib
import fcntl
import os
import platform
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpulet.errors import GpuletError, InputError, suggest
from gpulet.hardware.machine import Machine, Root
from gpulet.sim.mig_layout import arrange, initial_states
from gpulet.sim.profile import DriverProfile, Profile
from gpulet.sim.state import EVENTS_FILE, STATE_FILE, Fault, NodeState, SimulatedEvent, read_state
from gpulet.sim.tree import Node, Symlink, Tree, node_tree
from gpulet.system.files import make_folder, replacing, write_file, write_link


class SimulatedNode:
    def __init__(self, state_dir: Path, architecture: str = platform.machine()) -> None:
        self.root = state_dir.absolute() / "simulated"
        self.machine = Machine(
            host=Root(str(self.root), str(self.root)),
            proc=self.root / "proc",
            sys=self.root / "sys",
            architecture=architecture,
            nvml_loader="gpulet.sim.nvml.library:SimulatedNvml",
        )

    def boot(self, profile: Profile) -> None:
        """A node of the same profile keeps its faults, driver and MIG: hardware outlives agents."""
        make_folder((self.root / STATE_FILE).parent)
        with self._lock():
            earlier = self.state() if (self.root / STATE_FILE).exists() else None
            mig = initial_states(profile)
            fresh = NodeState(1, profile, profile.driver, profile.driver.version, mig=mig)
            (self.root / EVENTS_FILE).touch()
            self._save(earlier, earlier if earlier and earlier.profile == profile else fresh)

    def state(self) -> NodeState:
        try:
            return read_state(self.root)
        except FileNotFoundError:
            raise GpuletError(
                f"there is no simulated node in {self.root.parent}; start "
                "`gpulet agent --simulate PROFILE`, or set GPULET_STATE_DIR to its state folder"
            ) from None
        except msgspec.DecodeError as error:
            raise GpuletError(
                f"{self.root / STATE_FILE}: {error}; delete {self.root} to start afresh"
            ) from error

    def find_gpu(self, name: str) -> str:
        """The UUID of the GPU with this index or UUID."""
        uuids = [gpu.uuid for gpu in self.state().profile.gpus]
        indexes = {str(index): uuid for index, uuid in enumerate(uuids)}
        if uuid := (indexes | {uuid.lower(): uuid for uuid in uuids}).get(name.lower()):
            return uuid
        raise InputError(f"there is no GPU {name!r}; {suggest(name, [*indexes, *uuids])}")

    def set_mig(self, gpu: str, profiles: list[str] | None) -> None:
        """One MIG device for each profile name. `None` turns MIG mode off."""
        uuid = self.find_gpu(gpu)

        def change(state: NodeState) -> NodeState:
            if (mig := state.mig.get(uuid)) is None:
                raise InputError("it cannot do MIG; simulate a node that can, such as a100-mig")
            mig = replace(mig, instances=None) if profiles is None else arrange(uuid, mig, profiles)
            return replace(state, mig=state.mig | {uuid: mig})

        try:
            self._change(change)
        except InputError as error:
            raise InputError(f"GPU {gpu}: {error}") from error

    def raise_xid(
        self,
        gpu: str,
        code: int,
        gpu_instance_id: int | None = None,
        compute_instance_id: int | None = None,
    ) -> None:
        event = SimulatedEvent(self.find_gpu(gpu), code, gpu_instance_id, compute_instance_id)
        with (self.root / EVENTS_FILE).open("ab") as events:
            events.write(msgspec.json.encode(event) + b"\n")

    def inject(self, gpu: str, fault: Fault) -> None:
        uuid = self.find_gpu(gpu)
        self._change(lambda state: replace(state, faults=state.faults | {uuid: fault}))

    def clear(self, gpu: str | None = None) -> None:
        cleared = None if gpu is None else self.find_gpu(gpu)
        self._change(
            lambda state: replace(
                state, faults={u: f for u, f in state.faults.items() if cleared not in (None, u)}
            )
        )

    def install_driver(self, driver: DriverProfile, *, reload_module: bool = True) -> None:
        loaded = driver.version if reload_module else self.state().module_version
        self._change(lambda state: replace(state, driver=driver, module_version=loaded))

    def remove_driver(self) -> None:
        self._change(lambda state: replace(state, driver=None, module_version=None))

    def _change(self, change: Callable[[NodeState], NodeState]) -> None:
        self.state()
        with self._lock():
            earlier = self.state()
            self._save(earlier, change(earlier))

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        with (self.root / STATE_FILE).with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _save(self, earlier: NodeState | None, state: NodeState) -> None:
        write_file(self.root / STATE_FILE, msgspec.json.encode(state))
        architecture = self.machine.architecture
        tree = node_tree(state, architecture)
        write_tree(self.root, tree)
        if earlier and earlier != state:
            for path in node_tree(earlier, architecture).keys() - tree.keys():
                (self.root / path.lstrip("/")).unlink(missing_ok=True)


def write_tree(root: Path, tree: Tree) -> None:
    for name, entry in tree.items():
        path = root / name.lstrip("/")
        match entry:
            case Symlink(target):
                write_link(path, target)
            case Node(major, minor, mode):
                if not path.exists():
                    _make_node(path, os.makedev(major, minor), mode)
            case str():
                mode = 0o755 if entry.startswith("#!") else 0o644
                write_file(path, entry.encode(), mode=mode, durable=False)
            case bytes():
                write_file(path, entry, durable=False)


def _make_node(path: Path, number: int, mode: int) -> None:
    with replacing(path) as temporary:
        try:
            os.mknod(temporary, stat.S_IFCHR, number)
        except PermissionError:
            temporary.touch()  # Enough for anything but a real container, which needs root anyway.
        temporary.chmod(mode)
