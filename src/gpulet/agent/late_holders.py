"""Finds pods that the kubelet has recorded since the agent last asked who holds what.

The kubelet admits one pod at a time, and writes its checkpoint before it begins the next. So when
it asks for a device, the checkpoint has every earlier grant, however slow that admission was and
whichever agent answered it.
"""

from collections.abc import Sequence
from pathlib import Path

from gpulet.agent.snapshot import Snapshot
from gpulet.kubelet.checkpoint import UnreadableCheckpoint, read_grants
from gpulet.model.offers import Terms
from gpulet.policy.holdings import Grant, Held, locate, outdated


def late_holders(
    plugin_dir: Path, known: Sequence[Grant], now: Snapshot, ledger: Sequence[Terms]
) -> list[Held]:
    """Those that hold a device under a name or ID that is no longer on offer."""
    known_keys = set(map(_key, known))
    try:
        grants = [grant for grant in read_grants(plugin_dir) if _key(grant) not in known_keys]
    except UnreadableCheckpoint:
        return []  # `Holders` reports it.
    if not grants:
        return []
    holdings = (holding for grant in grants for holding in grant.holdings)
    plan = now.provision.plan
    return outdated(locate(holdings, now.inventory, ledger, grants), plan.offers, ledger, plan.dra)


def _key(grant: Grant) -> tuple[str | None, str | None, str]:
    holding = grant.holdings[0]
    return holding.pod_uid, holding.container, holding.resource
