"""A fault that keeps coming back needs more than it did the first time."""

from msgspec.structs import replace

from gpulet.policy.health.state import Finding, Need

# What a fault needs from its nth episode on.
ESCALATIONS = {
    Need.QUIET: {3: Need.RESET, 5: Need.HARDWARE},
    Need.RESET: {3: Need.HARDWARE},
    Need.REBOOT: {3: Need.HARDWARE},
}


def escalated(finding: Finding, episodes: int) -> Finding:
    reached = [need for nth, need in ESCALATIONS.get(finding.need, {}).items() if episodes >= nth]
    if not reached:
        return finding
    cause = f"{finding.cause}, {episodes} times over"
    return replace(finding, cause=cause, need=reached[-1], remedy=None)
