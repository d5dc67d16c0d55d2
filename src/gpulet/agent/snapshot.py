"""What the agent knows at one moment. Each change makes a new one."""

from dataclasses import dataclass, field

from gpulet.agent.provisioner import Provision, Situation
from gpulet.config.settings import Settings
from gpulet.model.hardware import Inventory
from gpulet.model.offers import Offer
from gpulet.model.runtime import RuntimeSetup
from gpulet.policy.holdings import Held
from gpulet.policy.withholding import Obstacles


@dataclass(frozen=True)
class Snapshot:
    situation: Situation
    provision: Provision
    offers: tuple[Offer, ...] = ()
    """As the kubelet was told, health included."""
    held: tuple[Held, ...] = ()
    obstacles: Obstacles = field(default_factory=Obstacles)

    @property
    def settings(self) -> Settings:
        return self.situation.settings

    @property
    def inventory(self) -> Inventory:
        return self.situation.inventory

    @property
    def runtime(self) -> RuntimeSetup | None:
        return self.situation.runtime
