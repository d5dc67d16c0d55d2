"""An agent with everything on: a cluster, NRI, a scraper, and pods at work on every GPU."""

import asyncio
import contextlib
import json
import socket
import tempfile
import uuid
from collections.abc import AsyncIterator
from pathlib import Path

from bench.nodes import serving
from gpulet.demo.rig import Rig
from gpulet.kubelet.checkpoint import CHECKPOINT
from gpulet.runtime.nri.stand_in import StandInRuntime
from gpulet.sim.profile import Profile
from tests.api_server import ApiServer

GPUS = 8
NODE = "gpu-1"
NRI_SOCKET = "nri.sock"
SCRAPE_SECONDS = 15
FIRST_PID = 4_100_000
# A kubeconfig costs 6 MiB that a pod does without, and a service account's folder is fixed.
AS_IN_A_POD = """
import os, pathlib
from gpulet.cluster import credentials
credentials.SERVICE_ACCOUNT = pathlib.Path(os.environ.pop("PYTHONPATH"))
"""

Address = tuple[str, int]


def scrape(address: Address) -> bytes:
    with socket.create_connection(address) as connection, connection.makefile("rb") as answer:
        connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        return answer.read()


@contextlib.asynccontextmanager
async def full_node(
    pods: int = GPUS,
    devices_each: int = 1,
    config: object = None,
    profile: str | Profile = "h100x8",
) -> AsyncIterator[tuple[Rig, Address]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    flags = [
        "--address={}:{}".format(*address),
        f"--node-name={NODE}",
        f"--nri-socket=/{NRI_SOCKET}",
        "--shared-devices-allocation-policy=packed",
    ]
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "sitecustomize.py").write_text(AS_IN_A_POD)
        server = stack.enter_context(ApiServer(folder))
        server.put(f"nodes/{NODE}")
        env = {
            "PYTHONPATH": str(folder),
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(server.port),
        }
        rig = await stack.enter_async_context(serving(profile, *flags, config=config, env=env))
        runtime = StandInRuntime(rig.folder / NRI_SOCKET)
        await runtime.start()
        stack.callback(runtime.stop)
        await runtime.accept()
        await _start_pods(rig, server, pods, devices_each)

        awaited = (b"DCGM_FI_PROF_DRAM_ACTIVE", f'pod="pod-{pods - 1}"'.encode())
        async with asyncio.timeout(60):
            while not (
                all(map(scrape(address).__contains__, awaited))
                and "GPUHealthy" in server.conditions(f"nodes/{NODE}")
                and (await rig.status()).nri_is_active
            ):
                await asyncio.sleep(0.1)
        stack.callback(asyncio.create_task(_keep_scraping(address)).cancel)
        yield rig, address


async def _start_pods(rig: Rig, server: ApiServer, count: int, devices_each: int) -> None:
    entries = []
    for number in range(count):
        name, uid = f"pod-{number}", str(uuid.uuid4())
        pod = {"metadata": {"uid": uid}, "spec": {"nodeName": NODE}}
        server.put(f"namespaces/default/pods/{name}", pod)
        admission = await rig.kubelet.admit(name, devices_each)
        entry = {"PodUID": uid, "ContainerName": "main", "ResourceName": admission.resource}
        entries.append(entry | {"DeviceIDs": {"0": admission.device_ids}})
        checkpoint = json.dumps({"Data": {"PodDeviceEntries": entries}})
        rig.kubelet.socket.with_name(CHECKPOINT).write_text(checkpoint)
        gpu = admission.device_ids[0].partition("::")[0]
        rig.node.add_process(gpu, FIRST_PID + number, 1 << 30, 5, pod_uid=uid)


async def _keep_scraping(address: Address) -> None:
    while True:
        await asyncio.sleep(SCRAPE_SECONDS)
        await asyncio.to_thread(scrape, address)
