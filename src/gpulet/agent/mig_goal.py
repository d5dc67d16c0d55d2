"""Which MIG layout the node is to have: its label's, the default, or one asked for by hand."""

import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from gpulet.agent.watched import Watched
from gpulet.config.mig_parted import Entry, MigParted, read_mig_parted
from gpulet.config.settings import Settings
from gpulet.errors import GpuletError
from gpulet.model.cluster import NodeView
from gpulet.model.hardware import Inventory
from gpulet.model.mig import CONFIG_LABEL
from gpulet.policy.mig.plan import Goal, Places, places_in
from gpulet.store.mig_choice import MigChoice, load_mig_choice, save_mig_choice
from gpulet.system.tasks import off_loop

# `gpulet mig apply` keeps asking while it waits. If it is interrupted, the GPUs come back.
LEASE_SECONDS = 5


class GoalSource:
    def __init__(self, settings: Callable[[], Settings], *, has_cluster: bool) -> None:
        self._settings = settings
        self._state_dir = Path(settings().state_dir)
        self._saved = load_mig_choice(self._state_dir) if has_cluster else MigChoice(1)
        self._file = Watched[MigParted](None, lambda path, _: read_mig_parted(path))
        self._by_hand: Goal | None = None
        self._lease_end = 0.0
        self.label = self._saved.label
        """Until the Node is seen, the last one that it had."""

    @property
    def places(self) -> Places:
        return self._saved.places

    @property
    def file_problem(self) -> str | None:
        return self._file.problem

    @property
    def by_hand(self) -> Goal | None:
        return self._by_hand if time.monotonic() < self._lease_end else None

    def on_node(self, node: NodeView) -> None:
        self.label = node.labels.get(CONFIG_LABEL) or None

    def standing_name(self, inventory: Inventory) -> str | None:
        settings = self._settings()
        if not settings.mig_manager_enabled:
            return None
        is_capable = any(gpu.mig for gpu in inventory.gpus)
        return self.label or (settings.mig_manager_default if is_capable else None)

    def current(self, inventory: Inventory) -> Goal | None:
        name = self.standing_name(inventory)
        return self.named(name) if name else self.by_hand

    def named(self, name: str, entries: tuple[Entry, ...] | None = None) -> Goal:
        if entries:
            return Goal(name, {name: entries})
        if file := self._file.value:
            return Goal(name, file.mig_configs)
        # The file may give a built-in name another meaning.
        return Goal(name, {}, problem=self._file.problem)

    def lease(self, goal: Goal, inventory: Inventory) -> None:
        if name := self.standing_name(inventory):
            raise GpuletError(
                f"the agent keeps this node at {name}; set the label {CONFIG_LABEL} instead"
            )
        if (other := self.by_hand) and other != goal:
            raise GpuletError(f"another command is applying {other.name}; wait for it")
        self._by_hand, self._lease_end = goal, time.monotonic() + LEASE_SECONDS

    def end_lease(self) -> None:
        self._by_hand = None

    async def refresh(self) -> None:
        await self._file.refresh(self._settings().mig_manager_config_file)
        await self._save(replace(self._saved, label=self.label))

    async def remember(self, inventory: Inventory) -> None:
        await self._save(replace(self._saved, places=places_in(inventory)))

    async def _save(self, choice: MigChoice) -> None:
        if choice != self._saved:
            self._saved = choice
            await off_loop(lambda: save_mig_choice(self._state_dir, choice))
