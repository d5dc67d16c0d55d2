"""The MIG commands of `gpulet sim`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpulet.cli.parser import Commands


def add_mig_commands(commands: "Commands") -> None:
    mig = commands.add("mig", "sim:mig", "Cut a GPU into MIG devices, or turn MIG off.")
    mig.add_argument("gpu", metavar="GPU", help="An index or a UUID.")
    mig.add_argument(
        "profiles",
        nargs="*",
        default=[],
        metavar="PROFILE",
        help="One for each device, such as 1g.5gb or 1c.3g.20gb; or the word off.",
    )
