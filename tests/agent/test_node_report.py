from tests.api_server import ApiServer
from tests.support import booted, eventually, healthy, serving, serving_config, shared, status_when


async def test_the_feature_file_follows_the_config(rig):
    path = rig.folder / "features.d/gfd"
    await serving_config(rig, "t4x4", shared(3), {"gpu": 12}, f"--output-file={path}")
    lines = (await eventually(lambda: path.exists() and path.read_text())).splitlines()
    assert {"nvidia.com/gpu.product=Tesla-T4-SHARED", "nvidia.com/gpu.replicas=3"} < set(lines)


async def test_unusable_credentials_cost_only_the_labels(rig):
    await serving(rig, "t4x4", 4, f"--kubeconfig={rig.folder}/missing", "--node-name=n")
    status = await status_when(rig, lambda status: status.problems)
    assert status.ready and "missing" in status.problems[0]
    rig.node.raise_xid("0", 79)
    await healthy(rig, 3)


async def test_labels_outlast_a_start_with_no_driver(rig):
    node = booted(rig.state_dir, "t4x4")
    node.remove_driver()
    with ApiServer(rig.folder) as server:
        labels = {"nvidia.com/gpu.count": "4"}
        server.put("nodes/n", {"metadata": {"labels": labels}})
        rig.start_agent("--simulate=t4x4", f"--kubeconfig={server.kubeconfig}", "--node-name=n")
        await eventually(lambda: "gpu.present" in str(server.get("nodes/n")))
        assert labels.items() <= server.get("nodes/n")["metadata"]["labels"].items()
