"""The commands of `gpulet cdi`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpulet.cli.parser import Commands


def add_cdi_commands(commands: "Commands") -> None: ...
