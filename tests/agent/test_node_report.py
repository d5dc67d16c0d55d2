from tests.support import eventually, healthy, serving, serving_config, shared, status_when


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
