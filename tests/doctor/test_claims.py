import pytest

from tests.doctor.manifests import agent_pod, event, ids, meta, node, pod, publish
from tests.doctor.stand_in import StandIn

DRIVER = "gpu.nvidia.com"


def claim(name, holds=None, **wish):
    request = {"name": "gpu", "exactly": {"deviceClassName": DRIVER, **wish}}
    made = {
        "kind": "ResourceClaim",
        "metadata": meta(name),
        "spec": {"devices": {"requests": [request]}},
    }
    result = {"request": "gpu", "driver": DRIVER, "pool": "a", "device": holds}
    return made | ({"status": {"allocation": {"devices": {"results": [result]}}}} if holds else {})


@pytest.fixture
def cluster():
    """A node with two GPUs, of which a claim has one, and a pod that names the claim `own`."""
    gpus = [{"name": f"gpu-{n}", "attributes": {"type": {"string": "gpu"}}} for n in range(2)]
    spec = {"driver": DRIVER, "nodeName": "a", "devices": gpus}
    cluster = StandIn(
        {"kind": "ResourceSlice", "metadata": {"name": "a"}, "spec": spec},
        *({"kind": "DeviceClass", "metadata": {"name": n}} for n in (DRIVER, "mig.nvidia.com")),
        claim("other", holds="gpu-0"),
        agent_pod("a"),
    )
    cluster.node = cluster.add(node("a", 0))
    publish(cluster.node, uses_dra=True)
    uses = [{"name": "gpu", "resourceClaimName": "own"}]
    cluster.pod = cluster.add(pod("job", 0, resourceClaims=uses))
    refusal = {"type": "PodScheduled", "message": "1 cannot allocate all claims"}
    cluster.pod["status"]["conditions"] = [refusal]
    return cluster


@pytest.mark.parametrize(
    ("wish", "words"),
    [
        ({"deviceClassName": "gpu.nvida.com"}, "did you mean gpu.nvidia.com?"),
        ({"deviceClassName": "mig.nvidia.com"}, "DRAPartitionableDevices"),
        ({"count": 3}, "no node publishes more than 2"),
        ({"count": 2}, "other claims leave at most 1 free"),
        ({"selectors": [{"cel": {"expression": "1 > 2"}}]}, "it selects by 1 > 2"),
    ],
)
@pytest.mark.parametrize("target", ["job", None])
def test_an_unallocated_claim_is_explained(cluster, wish, words, target):
    cluster.add(claim("own", **wish))
    (found,) = cluster.diagnose(target).findings
    assert found.id == "claim-unallocated" and words in f"{found.evidence} {found.remedy}"


def test_a_claim_that_does_not_exist(cluster):
    assert ids(cluster.diagnose("job")) == {"claim-missing"}


def test_a_claim_is_not_blamed_for_a_cordon(cluster):
    cluster.add(claim("own"))
    cluster.pod["status"]["conditions"] = []
    cluster.node["spec"]["unschedulable"] = True
    assert ids(cluster.diagnose("job")) == {"pending-cordon"}


def test_claims_that_may_not_be_read_are_not_taken_for_missing(cluster):
    cluster.refusals["resourceclaims"] = 403
    diagnosis = cluster.diagnose("job")
    assert ids(diagnosis) == {"pending"} and "ResourceClaims" in str(diagnosis.unchecked)


def test_a_claim_that_the_node_refuses(cluster):
    cluster.pod["spec"]["nodeName"] = "a"
    cluster.add(event(cluster.pod, "FailedPrepareDynamicResources", "gpu-1 is out of service"))
    (found,) = cluster.diagnose("job").findings
    assert found.id == "claim-unprepared" and "out of service" in found.evidence[0]


@pytest.mark.parametrize(
    ("version", "cdi", "is_found"),
    [("1.6.20", None, True), ("1.7.2", None, True), ("1.7.2", True, False), ("2.1.0", None, False)],
)
def test_a_runtime_that_ignores_cdi(cluster, version, cdi, is_found):
    cluster.objects.remove(cluster.pod)
    publish(cluster.node, uses_dra=True, cdi=cdi)
    cluster.node["status"]["nodeInfo"] = {"containerRuntimeVersion": f"containerd://{version}"}
    assert ids(cluster.diagnose()) == ({"dra-without-cdi"} if is_found else set())
