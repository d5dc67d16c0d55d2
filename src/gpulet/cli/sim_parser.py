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
    instance: dict[str, Any] = {"type": int, "metavar": "ID", "help": "A MIG GPU instance's ID."}
    xid.add_argument("--gpu-instance", **instance)
    signal = commands.add("signal", "sim:signal", "Set one of a GPU's health signals.")
    signal.add_argument("gpu", **gpu)
    signal.add_argument("name", metavar="NAME", help="Such as recovery-action or remap-pending.")
    signal.add_argument("value", metavar="VALUE", help="A number, true, false, or none.")
    faults = (
        ("lose", "lost", "Make a GPU fall off the bus."),
        ("hang", "hang", "Make every NVML call on a GPU hang."),
        ("crash", "crash", "Make every NVML call on a GPU kill its caller."),
        ("miscompute", "miscompute", "Make a GPU compute wrongly, even after a reboot."),
    )
    for name, fault, summary in faults:
        inject = commands.add(name, "sim:inject", summary)
        inject.add_argument("gpu", **gpu)
        inject.set_defaults(fault=fault)
    clear = commands.add("clear", "sim:clear", "Make one GPU healthy again, or all.")
    clear.add_argument("gpu", nargs="?", **gpu)
    reset = commands.add("reset", "sim:reset", "Reset a GPU, which ends some of its faults.")
    reset.add_argument("gpu", **gpu)
    commands.add("reboot", "sim:reboot", "Reboot the node, which ends all but lasting damage.")

    load = commands.add("load", "sim:load", "Make a GPU look busy.")
    load.add_argument("gpu", **gpu)
    load.add_argument("percent", type=int, metavar="PERCENT", help="From 0 to 100.")
    process = commands.add("process", "sim:process", "Show a process as using a GPU.")
    process.add_argument("gpu", **gpu)
    pid: dict[str, Any] = {"type": int, "metavar": "PID", "help": "As the host numbers it."}
    process.add_argument("pid", **pid)
    process.add_argument("--memory", type=int, default=1024, metavar="MIB", help="Default: 1024.")
    process.add_argument(
        "--percent", type=int, default=0, metavar="N", help="Its share of the SMs."
    )
    process.add_argument("--gpu-instance", **instance)
    end = commands.add("end-process", "sim:end_process", "Take a process off every GPU.")
    end.add_argument("pid", **pid)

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
