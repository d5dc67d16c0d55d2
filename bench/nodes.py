"""Starts agents on simulated nodes."""

import contextlib
import json
from collections.abc import AsyncIterator, Mapping

from gpulet.demo.rig import Rig, open_rig
from gpulet.sim.catalogue import to_yaml
from gpulet.sim.profile import Profile


def time_slicing(replicas: int | None) -> dict[str, object] | None:
    resources = [{"name": "nvidia.com/gpu", "replicas": replicas}]
    return {"sharing": {"timeSlicing": {"resources": resources}}} if replicas else None


@contextlib.asynccontextmanager
async def serving(
    profile: str | Profile,
    *arguments: str,
    config: object = None,
    env: Mapping[str, str] | None = None,
) -> AsyncIterator[Rig]:
    async with open_rig() as rig:
        if isinstance(profile, Profile):
            (rig.folder / "node.yaml").write_text(to_yaml(profile))
            profile = str(rig.folder / "node.yaml")
        (rig.folder / "config.json").write_text(json.dumps(config))
        await rig.kubelet.start()
        rig.start_agent(
            "--simulate", profile, f"--config-file={rig.folder}/config.json", *arguments, env=env
        )
        await rig.kubelet.until(rig.kubelet.healthy)
        yield rig
