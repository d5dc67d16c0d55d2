"""An annotation outlives its agent, so a report counts for less without a sign of one."""

from gpulet.doctor.evidence import Evidence
from gpulet.doctor.resources import gpu_counts
from gpulet.doctor.stack import Role
from gpulet.model.findings import Unchecked

AGENT_GONE = Unchecked("the driver and runtime", "the agent that last reported no longer runs")
AGENT_UNSEEN = Unchecked(
    "whether the agent's report is current", "nothing shows that it runs; run `gpulet doctor` there"
)


def weigh_reports(evidence: Evidence) -> None:
    for name, report in list(evidence.reports.items()):
        if _shows_agent(evidence, name):
            continue
        if report.facts.agent_is_pod and evidence.usage is not None:
            del evidence.reports[name]
            evidence.doubts[name] = AGENT_GONE
        elif report.facts.has_gpu:
            evidence.doubts[name] = AGENT_UNSEEN


def _shows_agent(evidence: Evidence, name: str) -> bool:
    """By its pod, or else by GPUs that no other plugin can be serving."""
    if agents := evidence.pods_in_role(name, Role.AGENT):
        return not all(pod.is_failing for pod in agents)
    node = (evidence.nodes or {}).get(name)
    is_served = node is not None and bool(gpu_counts(node.status.allocatable))
    return is_served and not evidence.pods_in_role(name, Role.PLUGIN)
