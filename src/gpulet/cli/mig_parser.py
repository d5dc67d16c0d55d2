"""The commands of `gpulet mig`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpulet.cli.parser import Commands

SETTINGS = ("state_dir", "kubelet_socket", "pod_resources_socket", "config_file")


def add_mig_commands(commands: "Commands", node_settings: Iterable[str]) -> None:
    for name, summary in (
        ("plan", "Show the least change that gives the GPUs a layout."),
        ("apply", "Make that change, through the agent if one is running."),
    ):
        command = commands.add(name, f"mig:{name}", summary, (*SETTINGS, *node_settings), json=True)
        command.add_argument("name", metavar="NAME", help="A config, such as all-1g.10gb.")
        command.add_argument(
            "-f", "--file", metavar="FILE", help="Take NAME from this file of mig-parted's format."
        )
