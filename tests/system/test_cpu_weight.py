import pytest

from gpulet.system.cpu_weight import weight_file

UID, ID = "0d6b2c1e-7f0a-4c55-9d51-3f6a1b2c3d4e", "ab" * 32
SLICE = f"kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{UID.replace('-', '_')}"


@pytest.mark.parametrize(
    ("cgroups", "expected"),
    [
        (f"0::/{SLICE}.slice/cri-containerd-{ID}.scope", (f"{SLICE}.slice/cpu.weight", 400)),
        (f"0::/{SLICE}.slice/crio-{ID}.scope/container", (f"{SLICE}.slice/cpu.weight", 400)),
        (
            f"5:cpuset:/other\n4:cpu,cpuacct:/kubepods/burstable/pod{UID}/{ID}\n0::/",
            (f"cpu,cpuacct/kubepods/burstable/pod{UID}/cpu.shares", 4096),
        ),
        (f"2:cpu:/k8s.io/{ID}", (f"cpu/k8s.io/{ID}/cpu.shares", 4096)),
        ("0::/", None),
        (f"0::/../../pod{UID}/{ID}", None),
        ("0::/system.slice/gpulet.service", None),
    ],
)
def test_only_the_own_pod_s_weight_is_raised(cgroups, expected):
    assert weight_file(cgroups, UID) == expected
