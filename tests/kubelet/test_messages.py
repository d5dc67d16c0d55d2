import re
import tomllib
from pathlib import Path

from gpulet.kubelet import pod_resources, rpc

PROJECT = Path(__file__).parents[2]


async def test_the_kubelets_reply_may_be_larger_than_any_one_listing(short_path, monkeypatch):
    monkeypatch.setattr(pod_resources, "DEADLINE_SECONDS", 30)
    reply = rpc.GET_ALLOCATABLE.reply()
    reply.devices.add(resource_name="example.com/other", device_ids=["x" * 50] * 100_000)
    reply.devices.add(resource_name="nvidia.com/gpu", device_ids=["GPU-a"])

    async def answer(*_):
        return reply

    server = await rpc.serve(socket := short_path / "kubelet.sock", {rpc.GET_ALLOCATABLE: answer})
    try:
        assert await pod_resources.healthy_ids(socket, "nvidia.com/gpu") == {"GPU-a"}
    finally:
        await server.stop(grace=None)


def test_the_oldest_protobuf_allowed_is_the_one_that_the_generated_modules_demand():
    sources = (path.read_text() for path in PROJECT.glob("src/**/*_pb2.py"))
    (version,) = {re.search(r"Protobuf Python Version: (\S+)", text)[1] for text in sources}
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    assert f"protobuf>={version}" in project["dependencies"]
