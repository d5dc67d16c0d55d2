"""The commands of `gpulet sim`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpulet.cli.parser import Commands


def add_sim_commands(commands: "Commands") -> None:
    gpu: dict[str, Any] = {"metavar": "GPU", "help": "An index or a UUID."}
    commands.add("profiles", "sim:profiles", "List the built-in profiles.", (), json=True)
    xid = commands.add("xid", "sim:xid", "Raise an XID error on a GPU.")
    xid.add_argument("gpu", **gpu)
    xid.add_argument("code", type=int, metavar="CODE", help="Such as 79, or the harmless 31.")
    faults = (
        ("lose", "lost", "Make a GPU fall off the bus."),
        ("hang", "hang", "Make every NVML call on a GPU hang."),
        ("crash", "crash", "Make every NVML call on a GPU kill its caller."),
    )
    for name, fault, summary in faults:
        inject = commands.add(name, "sim:inject", summary)
        inject.add_argument("gpu", **gpu)
        inject.set_defaults(fault=fault)
    clear = commands.add("clear", "sim:clear", "Clear the faults of one GPU, or of all.")
    clear.add_argument("gpu", nargs="?", **gpu)

    mig = commands.add("mig", "sim:mig", "Cut a GPU into MIG devices, or turn MIG off.")
    mig.add_argument("gpu", **gpu)
    profiles = "One for each device, such as 1g.5gb or 1c.3g.20gb; or the word off."
    mig.add_argument("profiles", nargs="*", default=[], metavar="PROFILE", help=profiles)

    driver = commands.group("driver", "Change the simulated driver.")
    driver.add("remove", "sim:remove_driver", "Unload the driver and delete its files.")
    install = driver.add("install", "sim:install_driver", "Install a driver over the current one.")
    install.add_argument("version", nargs="?", metavar="VERSION", help="Default: the profile's.")
    install.add_argument("--cuda", metavar="VERSION", help="The CUDA version that it supports.")
    install.add_argument(
        "--without", action="append", default=[], metavar="LIBRARY", help="Leave a library out."
    )
    install.add_argument(
        "--no-reload", action="store_true", help="Keep the old kernel module: a version mismatch."
    )
