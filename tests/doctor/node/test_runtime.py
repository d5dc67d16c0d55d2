import json
import os
import time

import pytest

from tests.doctor.node.host import CONTAINERD, CRI, GUARDED, NVIDIA, TOOLKIT, containerd

K3S = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"
DROP_IN = "/etc/containerd/conf.d/99-nvidia.toml"
DOCKER = json.dumps({"runtimes": {"nvidia": {"path": NVIDIA}}})
CRIO = f'[crio.runtime.runtimes.nvidia]\nruntime_path = "{NVIDIA}"\n'
WRAPPER = "/usr/local/bin/gpulet-runtime"
SAVED = {
    "plainly": lambda text: text,
    "without a last line end": str.rstrip,
    "on Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
}
NOT_THE_DEFAULT = {
    **{f"containerd {v}": {CONTAINERD: containerd("runc", version=v)} for v in CRI},
    "containerd with no default": {CONTAINERD: containerd(None)},
    "a drop-in": {
        CONTAINERD: 'imports = ["conf.d/*.toml"]\n' + containerd("runc", None),
        DROP_IN: containerd("runc"),
    },
    "CRI-O": {"/etc/crio/crio.conf.d/99-nvidia.toml": CRIO},
    "Docker": {"/etc/docker/daemon.json": DOCKER},
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("engine", NOT_THE_DEFAULT)
def test_the_diff_makes_nvidias_runtime_the_default(stack, engine, saved):
    (stack.folder / CONTAINERD[1:]).unlink()
    for path, text in NOT_THE_DEFAULT[engine].items():
        stack.write(path, SAVED[saved](text))
    stack.apply(stack.only("default-runtime-not-nvidia"))
    stack.only()


def test_a_plugin_that_crashes_under_runc(boot):
    host = boot()
    host.with_crashing_nvidia_plugin()
    host.write(CONTAINERD, containerd(None, None))
    found = host.only("default-runtime-not-nvidia", "no-device-plugin")
    assert found.severity == "error" and found.fix.startswith("nvidia-ctk runtime configure")


def test_gpulet_needs_the_default_runtime_only_where_it_leaves_the_work_to_one(ours):
    ours.with_gpulet(strategies=("volume-mounts",))
    ours.write(CONTAINERD, containerd(None, None))
    ours.only()
    ours.with_toolkit(containerd("runc"))
    ours.only("default-runtime-not-nvidia")
    for changes in ({"strategies": ("volume-mounts",), "nri_is_active": True}, {}):
        ours.with_gpulet(**changes)
        ours.only()


def test_a_drop_in_that_is_not_imported(stack):
    stack.write(CONTAINERD, "version = 2\n")
    stack.write(DROP_IN, containerd())
    stack.apply(stack.only("runtime-config-unused", "default-runtime-not-nvidia"))
    stack.only()


def test_the_wrong_containerd_was_configured(stack):
    stack.write(K3S, containerd(None, None))
    found = stack.only("runtime-config-unused", "default-runtime-not-nvidia")
    assert "/etc/rancher/k3s/config.yaml" in found.remedy and found.fix is None


@pytest.mark.parametrize(
    ("default", "handler", "severity"),
    [("nvdia", "nvdia", "warning"), ("nvidia", "nvdia", "error"), ("nvdia", "nvidia", "error")],
)
def test_a_misspelt_handler(stack, default, handler, severity):
    stack.write(CONTAINERD, containerd(default, handler))
    found = next(iter(stack.found().values()))
    assert (found.id, found.severity) == ("handler-misspelt", severity)
    stack.apply(found)
    stack.only()


@pytest.mark.parametrize("name", ["nvidia-cdi", "gpu", "native"])
def test_another_name_is_no_misspelling(stack, name):
    stack.write(CONTAINERD, containerd(name, name))
    stack.only()


def test_a_default_that_is_not_configured(ours):
    ours.write(CONTAINERD, containerd("nvidia", None))
    ours.apply(ours.only("default-handler-missing"))
    ours.only()


def test_a_toolkit_removed_while_it_was_the_default(ours):
    ours.with_toolkit()
    ours.only()
    (ours.folder / NVIDIA[1:]).unlink()
    found = ours.only("runtime-program-missing")
    assert found.severity == "error"
    ours.apply(found)
    assert ours.only("runtime-program-missing").severity == "warning"


def test_a_config_newer_than_the_runtime(stack):
    stack.run(9, "/usr/bin/containerd")
    stack.write("/proc/9/stat", "9 (containerd) S " + "0 " * 30)
    stack.write("/proc/stat", f"cpu 0\nbtime {int(time.time())}\n")
    stack.only()
    os.utime(stack.folder / CONTAINERD[1:], (0, time.time() + 60))
    assert stack.only("runtime-not-restarted").fix == "systemctl restart containerd"


@pytest.mark.parametrize("saved", SAVED)
def test_volume_mounts_that_the_toolkit_ignores(stack, saved):
    text = GUARDED.replace("true", "false") + "[nvidia-container-cli]\nload-kmods = true\n"
    stack.write(TOOLKIT, SAVED[saved](text))
    stack.apply(stack.only("volume-mounts-ignored"))
    stack.only()


@pytest.mark.parametrize(
    "config", [None, "#accept-nvidia-visible-devices-as-volume-mounts = false"]
)
def test_following_the_remedies_from_the_toolkits_defaults(stack, config):
    stack.with_nvidia_plugin("envvar")
    file = stack.write(TOOLKIT, config or "")
    if config is None:
        file.unlink()
    found = stack.only("any-pod-takes-all-gpus")
    assert "DEVICE_LIST_STRATEGY=volume-mounts" in found.remedy
    stack.apply(found)
    stack.only("envvar-ignored")
    stack.with_nvidia_plugin("volume-mounts")
    stack.only()


def test_nri_closes_what_a_leftover_toolkit_leaves_open(ours):
    ours.with_toolkit(toolkit="")
    assert "volume-mounts" not in ours.only("any-pod-takes-all-gpus").fix
    ours.with_gpulet(nri_is_active=True)
    ours.only()


def test_gpulet_runtime_is_judged_by_its_own_defaults(ours):
    ours.write(WRAPPER)
    ours.with_toolkit(containerd(program=WRAPPER), toolkit="")
    ours.only()
    ours.write(TOOLKIT, "accept-nvidia-visible-devices-envvar-when-unprivileged = true\n")
    ours.apply(ours.only("any-pod-takes-all-gpus"))
    ours.only()
    ours.with_gpulet(strategies=("envvar",))
    ours.only("envvar-ignored")


def test_the_operators_toolkit_is_set_through_its_chart(stack):
    folder = "/usr/local/nvidia/toolkit"
    stack.write(f"{folder}/nvidia-container-runtime")
    stack.write(CONTAINERD, containerd(program=f"{folder}/nvidia-container-runtime"))
    stack.write(f"{folder}/.config/nvidia-container-runtime/config.toml", GUARDED.splitlines()[0])
    remedy = stack.only("volume-mounts-ignored").remedy
    assert "ACCEPT_NVIDIA_VISIBLE_DEVICES_AS_VOLUME_MOUNTS=true in toolkit.env" in remedy


def test_a_diff_shows_no_credential(stack):
    auth = f'[plugins.{CRI[2]}.registry.headers]\nX-Key = ["hunter2"]\nX-Other = ["hunter3"]\n'
    stack.write(CONTAINERD, containerd(None) + auth)
    found = stack.only("default-runtime-not-nvidia")
    assert "hunter" not in found.fix
    stack.apply(found)
    stack.only()

    (stack.folder / CONTAINERD[1:]).unlink()
    proxied = json.loads(DOCKER) | {"proxies": {"http-proxy": "http://me:hunter2@proxy"}}
    stack.write("/etc/docker/daemon.json", json.dumps(proxied))
    assert "hunter" not in repr(stack.only("default-runtime-not-nvidia"))


def test_a_config_that_does_not_parse_is_not_judged(stack):
    stack.write(CONTAINERD, "[plugins")
    stack.only()
    assert any(CONTAINERD in each.what for each in stack.report().unchecked)
