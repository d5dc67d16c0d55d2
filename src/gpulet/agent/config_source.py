"""Keeps the settings in step with the config file, and with the node label that picks it."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from gpulet.config.resolve import Given, choose_config_file
from gpulet.config.settings import Settings
from gpulet.errors import InputError
from gpulet.model.cluster import NodeView
from gpulet.model.status import ConfigStatus
from gpulet.store.config_choice import load_choice, save_choice
from gpulet.system.files import file_revision
from gpulet.system.tasks import Alarm, off_loop

log = logging.getLogger(__name__)

CHECK_SECONDS = 2
# An editor empties a file before it fills it, and an empty file is a valid config.
QUIET_SECONDS = 0.3
LABEL_WAIT_SECONDS = 3


class ConfigSource:
    """`vet` raises `InputError` for settings that cannot work on this node."""

    def __init__(
        self,
        given: Given,
        *,
        vet: Callable[[Settings], None],
        on_change: Callable[[], None],
        on_refusal: Callable[[str], None],
    ) -> None:
        self._given = given
        self._vet, self._on_change, self._on_refusal = vet, on_change, on_refusal
        self._alarm = Alarm()
        self._node_seen = asyncio.Event()
        self._base = self.settings = given.alone()
        self._state_dir = self._base.state_path
        self._label: str | None = None
        self._revision: object = None
        self.status = ConfigStatus(loaded=False)
        if self._base.config_file_srcdir is None:
            self._revision = self._read_revision()
            self._adopt(*self._load())  # A bad file ends the agent here, before it has begun.
        else:
            # The last label that worked stands in while the API server is away.
            self._label = load_choice(self._state_dir)

    def on_node(self, node: NodeView) -> None:
        self._label = node.labels.get(self._base.node_label) or None
        self._node_seen.set()
        self._alarm.ring()

    def reload(self) -> None:
        self._revision = None
        self._alarm.ring()

    async def run(self, *, has_cluster: bool) -> None:
        if not self.status.loaded:
            if has_cluster and self._label is None:
                await asyncio.wait(
                    [asyncio.create_task(self._node_seen.wait())], timeout=LABEL_WAIT_SECONDS
                )
            await self._try_load(self._read_revision())
        while True:
            await self._alarm.sleep(CHECK_SECONDS)
            while (revision := self._read_revision()) != self._revision:
                await asyncio.sleep(QUIET_SECONDS)
                if revision == self._read_revision():
                    await self._try_load(revision)

    async def _try_load(self, revision: object) -> None:
        self._revision, label = revision, self._label
        try:
            file, settings = await off_loop(self._load)
            await off_loop(lambda: self._vet(settings))
        except InputError as error:
            earlier = self.status
            self.status = ConfigStatus(earlier.loaded, earlier.file, str(error))
            keeping = "keeping the last good config" if earlier.loaded else "offering no GPU yet"
            log.error("%s: %s", keeping, error)
            self._on_refusal(f"{keeping}: {error}")
        else:
            self._adopt(file, settings)
            if self._base.config_file_srcdir:
                await off_loop(lambda: save_choice(self._state_dir, label))
        self._on_change()

    def _load(self) -> tuple[Path | None, Settings]:
        file = choose_config_file(self._base, self._label)
        return file, self._given.with_file(file)

    def _adopt(self, file: Path | None, settings: Settings) -> None:
        if file or self.status.loaded:
            log.info("loaded the config from %s", file or "flags and variables")
        self.settings = settings
        self.status = ConfigStatus(loaded=True, file=str(file) if file else None)

    def _read_revision(self) -> object:
        try:
            file = choose_config_file(self._base, self._label)
        except InputError as error:
            return str(error)
        gke_file = self._base.gpu_config if self._base.gke else None
        return [(path, file_revision(path)) for path in (file, gke_file) if path]
