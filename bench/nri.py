"""The NRI plugin's answer to CreateContainer, over its real socket."""

import json
import time
from collections.abc import AsyncIterator

from bench.figure import Figure
from bench.nodes import serving
from gpulet.kubelet.checkpoint import CHECKPOINT
from gpulet.runtime.nri import api_pb2 as api
from gpulet.runtime.nri.stand_in import StandInRuntime

ROUNDS = 500
TARGET_MILLISECONDS = 2
SOCKET = "nri.sock"


async def measure() -> AsyncIterator[Figure]:
    async with serving("h100x8", f"--nri-socket=/{SOCKET}") as rig:
        runtime = StandInRuntime(rig.folder / SOCKET)
        await runtime.start()
        connection = await runtime.accept()
        admission = await rig.kubelet.admit("pod", 8)
        entry = {
            "PodUID": "pod",
            "ContainerName": "main",
            "ResourceName": admission.resource,
            "DeviceIDs": {"0": admission.device_ids},
            "AllocResp": "A" * (admission.reply.ByteSize() * 4 // 3),
        }
        others = [entry | {"PodUID": str(n), "DeviceIDs": {"0": [str(n)]}} for n in range(30)]
        checkpoint = json.dumps({"Data": {"PodDeviceEntries": [entry, *others]}})
        admitted = api.Container(
            mounts=[
                api.Mount(destination=mount.container_path, source=mount.host_path, options=["ro"])
                for mount in admission.reply.mounts
            ],
            linux=api.Linux(
                devices=[api.LinuxDevice(path=d.container_path) for d in admission.reply.devices]
            ),
        )
        # The pod's UID, its container, and whether the checkpoint has changed since the last.
        cases = {
            "a CUDA image with no GPU": ("other", api.Container(), False),
            "8 GPUs, just admitted": ("pod", admitted, True),
            "8 GPUs and the whole driver to add": ("pod", api.Container(), False),
        }
        for name, (uid, container, is_new) in cases.items():
            request = api.CreateContainerRequest(pod=api.PodSandbox(uid=uid), container=container)
            request.container.name = "main"
            request.container.env.append("NVIDIA_VISIBLE_DEVICES=all")
            samples = []
            for _ in range(ROUNDS):
                if is_new:
                    rig.kubelet.socket.with_name(CHECKPOINT).write_text(checkpoint)
                started = time.perf_counter()
                adjustment = await connection.create(request)
                samples.append((time.perf_counter() - started) * 1000)
                assert adjustment.env
            yield Figure(f"NRI answer, {name}", samples, "ms", TARGET_MILLISECONDS)
        runtime.stop()
