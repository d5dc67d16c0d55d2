"""The changes that can be made to a GPU. Each raises `GpuletError` with the driver's reason."""

import abc
import contextlib
from collections.abc import Iterator

from gpulet.errors import GpuletError, suggest
from gpulet.hardware.nvml.messages import Change, CreateMig, DestroyMig, SetMigMode
from gpulet.model.hardware import Inventory, Mig, MigDevice, TimeSlice
from gpulet.model.mig import split_device_name


class Controls(abc.ABC):
    """When a change of MIG returns, `inventory` shows it."""

    @property
    @abc.abstractmethod
    def inventory(self) -> Inventory: ...

    @abc.abstractmethod
    async def refresh(self) -> Inventory: ...

    @abc.abstractmethod
    async def reset(self, uuid: str) -> None: ...

    @abc.abstractmethod
    async def _change(self, change: Change) -> None: ...

    @abc.abstractmethod
    async def _run_nvidia_smi(self, *arguments: str) -> None: ...

    async def create_mig(self, gpu_uuid: str, profile_name: str, start: int) -> MigDevice:
        """It goes into the GPU instance of that profile at `start`, which is made if need be."""
        with failing_to(f"create {profile_name} at memory slice {start} of {gpu_uuid}"):
            mig, (name, slices) = self._mig(gpu_uuid), split_device_name(profile_name)
            if not mig.enabled:
                raise GpuletError("its MIG mode is off")
            profiles = {profile.name: profile for profile in mig.profiles}
            if (profile := profiles.get(name)) is None:
                raise GpuletError(f"it has no such profile; {suggest(name, profiles)}")
            if start not in profile.starts:
                raise GpuletError(f"{name} can start only at {', '.join(map(str, profile.starts))}")
            present = (i.id for i in mig.instances if (i.profile, i.start) == (name, start))
            slices = slices or profile.gpu_slices
            await self._change(CreateMig(gpu_uuid, profile, start, slices, next(present, None)))
            earlier = {(each.gpu_instance_id, each.compute_instance_id) for each in mig.devices}
            for device in self._mig(gpu_uuid).devices:
                place = (device.gpu_instance_id, device.compute_instance_id)
                is_alike = device.start == start and device.compute_slices == slices
                if is_alike and place not in earlier:
                    return device
            raise GpuletError("the driver made it, but does not list it")

    async def destroy_mig(self, gpu_uuid: str, gpu_instance_id: int) -> None:
        """With its compute instances. One that a process uses is refused, and left whole."""
        with failing_to(f"destroy GPU instance {gpu_instance_id} of {gpu_uuid}"):
            await self._change(DestroyMig(gpu_uuid, gpu_instance_id))

    async def set_mig_mode(self, gpu_uuid: str, enabled: bool) -> None:
        """Resets the GPU if it needs that. If the reset fails, the mode stays pending."""
        with failing_to(f"turn MIG mode {'on' if enabled else 'off'} on {gpu_uuid}"):
            mig = self._mig(gpu_uuid)
            if mig.enabled == enabled and not mig.is_pending:
                return
            if mig.instances and not enabled:
                raise GpuletError("it still has instances")
            await self._change(SetMigMode(gpu_uuid, enabled))
            if self._mig(gpu_uuid).enabled != enabled:
                try:
                    await self.reset(gpu_uuid)
                except GpuletError as error:
                    remedy = "stop what has it open, such as DCGM, or reboot"
                    raise GpuletError(f"{error}; {remedy}") from error
                await self.refresh()
            if self._mig(gpu_uuid).enabled != enabled:
                raise GpuletError("the mode is still pending after a reset; reboot")

    async def set_time_slice(self, gpu_uuid: str, interval: TimeSlice | str) -> None:
        """NVML has no public call for it."""
        with failing_to(f"set the time slice of {gpu_uuid}"):
            if interval not in (intervals := list(TimeSlice)):
                raise GpuletError(f"there is no {interval!r}; {suggest(interval, intervals)}")
            number = str(intervals.index(TimeSlice(interval)))
            await self._run_nvidia_smi("compute-policy", "-i", gpu_uuid, "--set-timeslice", number)

    def _mig(self, gpu_uuid: str) -> Mig:
        inventory = self.inventory
        gpu = next((gpu for gpu in inventory.gpus if gpu.uuid == gpu_uuid), None)
        if gpu is None or gpu.mig is None:
            raise GpuletError("it cannot do MIG" if gpu else "there is no such GPU")
        if problem := inventory.unreachable.get(gpu_uuid) or gpu.mig.problem:
            raise GpuletError(problem)
        return gpu.mig


@contextlib.contextmanager
def failing_to(purpose: str) -> Iterator[None]:
    try:
        yield
    except GpuletError as error:
        raise GpuletError(f"cannot {purpose}: {error}") from error
