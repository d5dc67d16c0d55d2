"""Gets the state folder back for an agent in a pod, if it is deleted on the host."""

import asyncio
import logging

from gpulet.agent.kept_record import CHECK_SECONDS, write_off_loop
from gpulet.config.settings import Settings
from gpulet.system.logs import Notice
from gpulet.system.mounts import mount_again_if_deleted

log = logging.getLogger(__name__)


async def keep_state_folder(settings: Settings) -> None:
    """The owner of each file then writes it again."""
    folder, notice = settings.state_path, Notice(log)
    while settings.host_root != "/":
        await asyncio.sleep(CHECK_SECONDS)
        try:
            if await write_off_loop(lambda: mount_again_if_deleted(folder, settings.host_root)):
                log.warning("%s was deleted on the host, and has been made again", folder)
        except OSError as error:
            notice.report(
                f"{folder} was deleted on the host, and cannot be mounted again: {error.strerror}; "
                "delete this pod, and then disable again any GPU that a command had disabled"
            )
