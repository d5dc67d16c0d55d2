"""Debian-family and RHEL-family images find the driver, whoever the container runs as."""

import json

import pytest

from .harness import GLIBC_IMAGES, Agent, Cluster, fresh_state_dir

SECURITY_CONTEXTS = {
    "root": {},
    "non-root-read-only": {
        "runAsUser": 1000,
        "runAsGroup": 1000,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    },
}


@pytest.fixture(scope="module", params=SECURITY_CONTEXTS)
def pods_by_image(request):
    """The tests only look, so they share these pods. NRI is off: the reply must be enough."""
    context = SECURITY_CONTEXTS[request.param]
    with Cluster() as cluster, Agent(fresh_state_dir(), "--nri-socket=") as agent:
        agent.wait_until_ready()
        pods = {
            image: cluster.create_pod(image=image, gpus=1, securityContext=context)
            for image in (*GLIBC_IMAGES, "own-hwcaps")
        }
        yield pods


@pytest.fixture(params=GLIBC_IMAGES)
def pod(request, pods_by_image):
    pod = pods_by_image[request.param]
    pod.wait_until_running()
    return pod


def test_driver_libraries_load_by_name(pod):
    expected = {
        "libcuda.so.1": "loaded, CUDA 13000",
        "libnvidia-ml.so.1": "loaded",
        "libnvidia-encode.so.1": "loaded",
        "libnvidia-opencl.so.1": "loaded",
        "libEGL_nvidia.so.0": "loaded",
        "libGLX_nvidia.so.0": "loaded",
    }

    assert pod.load_libraries(*expected) == expected


def test_opencl_vulkan_and_egl_are_pointed_at_the_driver(pod):
    opencl = pod.exec("cat", "/etc/OpenCL/vendors/nvidia.icd")
    vulkan = json.loads(pod.exec("cat", "/etc/vulkan/icd.d/nvidia_icd.json"))
    egl = json.loads(pod.exec("cat", "/usr/share/glvnd/egl_vendor.d/10_nvidia.json"))

    assert opencl.strip() == "libnvidia-opencl.so.1"
    assert vulkan["ICD"]["library_path"] == "libGLX_nvidia.so.0"
    assert egl["ICD"]["library_path"] == "libEGL_nvidia.so.0"


def test_nvidia_smi_runs_from_the_path(pod):
    assert "580.178.04" in pod.exec("nvidia-smi")


def test_search_paths_stay_as_the_image_set_them(pod):
    environment = pod.environment()

    assert environment["LD_LIBRARY_PATH"] == "/opt/app/lib"
    assert environment["PATH"] == "/opt/app/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def test_an_image_keeps_its_own_optimised_libraries(pods_by_image):
    pod = pods_by_image["own-hwcaps"]
    pod.wait_until_running()
    expected = dict.fromkeys(("libown-x86-64-v2.so", "libown-tls.so", "libnvcuvid.so"), "loaded")

    assert pod.load_libraries(*expected) == expected
