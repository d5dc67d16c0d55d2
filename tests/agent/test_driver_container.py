"""CRI-O refuses a privileged container a device node that is named by another path on the host."""

import subprocess

import yaml

from tests.support import booted, gpulet, needs_root, serving


def nodes_in_spec(text):
    spec = yaml.safe_load(text)
    edits = [spec["containerEdits"], *(device["containerEdits"] for device in spec["devices"])]
    return [(n["path"], n["hostPath"]) for each in edits for n in each.get("deviceNodes", ())]


@needs_root
async def test_the_response_and_the_cdi_specs_name_the_host_s_nodes(rig):
    host = booted(rig.state_dir, "t4x4").root
    container = host / "run/nvidia/driver"
    container.mkdir(parents=True)
    subprocess.run(["cp", "--archive", host / "usr", host / "dev", container], check=True)
    specs = rig.folder / "cdi"
    await serving(
        rig, "t4x4", 4, "--device-list-strategy=native,cdi-cri", f"--cdi-spec-dir={specs}"
    )

    reply = (await rig.kubelet.admit("pod", 1)).reply
    environment = {"GPULET_STATE_DIR": str(rig.state_dir), "GPULET_SIMULATE": "t4x4"}
    generated = gpulet("cdi", "generate", env=environment)

    for nodes in (
        [(node.container_path, node.host_path) for node in reply.devices],
        nodes_in_spec((specs / "k8s.device-plugin.nvidia.com-gpu.json").read_text()),
        nodes_in_spec(generated.stdout),
    ):
        assert "/dev/nvidiactl" in dict(nodes)
        assert nodes == [(path, f"{host}{path}") for path, _ in nodes]
    assert f"under {container}" in rig.log()
