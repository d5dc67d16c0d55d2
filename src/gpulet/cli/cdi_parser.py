"""The commands of `gpulet cdi`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpulet.cli.parser import Commands


def add_cdi_commands(commands: "Commands") -> None:
    generate = commands.add(
        "generate",
        "cdi:generate",
        "Write a CDI spec for nvidia.com/gpu. Run it again after a reboot, driver or MIG change.",
        ("state_dir", "nvidia_driver_root", "nvidia_dev_root", "simulate"),
        json=True,
    )
    generate.add_argument(
        "--output",
        metavar="FILE",
        help="A .yaml or .json file, such as /var/run/cdi/nvidia.yaml. Default: standard output.",
    )
    generate.add_argument(
        "--no-additional-gids",
        action="store_true",
        help="Leave out the groups of device nodes, for an engine older than CDI 0.7.",
    )
