"""Doctor's view of the rig. There is no API server, so the kubelet's state stands in for one."""

import asyncio

from gpulet.config.settings import Settings
from gpulet.demo.rig import Rig
from gpulet.doctor import node
from gpulet.doctor.census import PodCensus
from gpulet.doctor.evidence import Evidence
from gpulet.doctor.judge import Diagnosis, judge
from gpulet.doctor.objects import (
    Container,
    Meta,
    Node,
    NodeMeta,
    NodeStatus,
    Pod,
    PodSpec,
    Resources,
)
from gpulet.doctor.resources import GPU
from gpulet.doctor.target import Target

NODE = "gpu-1"
NAMESPACE = "default"
MAX_PODS = {"pods": "110"}


async def diagnose_pending(rig: Rig, name: str, count: int) -> Diagnosis:
    kubelet, census = rig.kubelet, PodCensus()
    evidence = Evidence(Target("pod", NAMESPACE, name), pods=[_pod(name, count, "")])
    for holder, admission in kubelet.pods.items():
        census.count(_pod(holder, len(admission.device_ids), NODE))
    census.complete(evidence)
    status = NodeStatus(
        capacity=MAX_PODS | {GPU: str(len(kubelet.devices[GPU]))},
        allocatable=MAX_PODS | {GPU: str(len(kubelet.healthy()))},
    )
    evidence.nodes = {NODE: Node(NodeMeta(NODE), status=status)}

    settings = Settings(
        node_name=NODE,
        state_dir=str(rig.state_dir),
        host_root=str(rig.folder),
        cdi_spec_dir=str(rig.folder / "cdi"),
        kubelet_socket=str(kubelet.socket),
        pod_resources_socket=str(kubelet.pod_resources_socket),
    )
    if report := await asyncio.to_thread(node.examine, settings, await rig.status()):
        evidence.reports[NODE] = report
    return judge(evidence)


def _pod(name: str, count: int, node_name: str) -> Pod:
    container = Container("main", resources=Resources(limits={GPU: str(count)}))
    return Pod(Meta(name, NAMESPACE), PodSpec((container,), node_name=node_name))
