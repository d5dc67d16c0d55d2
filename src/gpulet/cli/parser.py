"""Every command and flag. A handler is named, not imported, so that no command pays for another."""

import argparse
import os
from collections.abc import Iterable
from typing import Any, NoReturn

from gpulet import __version__
from gpulet.config.settings import SETTINGS, Settings, resolve_settings
from gpulet.errors import InputError, suggest

NODE_SETTINGS = ("nvidia_driver_root", "container_driver_root", "host_root", "simulate")


class Parser(argparse.ArgumentParser):
    """Reports a wrong call in one line, with the nearest right one."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")

    def parse_known_args(self, *arguments: Any, **options: Any) -> Any:
        call, unknown = super().parse_known_args(*arguments, **options)
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].partition("=")[0]
            raise InputError(f"unknown flag {flag}; {suggest(flag, self._option_string_actions)}")
        return call, unknown

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            what = str(action.metavar or action.dest).lower()
            raise InputError(f"unknown {what} {value!r}; {suggest(value, action.choices)}")


class Commands:
    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def group(self, name: str, summary: str) -> "Commands":
        return Commands(self._choices.add_parser(name, help=summary, description=summary))

    def add(
        self,
        name: str,
        handler: str,
        summary: str,
        settings: Iterable[str] = ("state_dir",),
        *,
        json: bool = False,
    ) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser
        parser = self._choices.add_parser(name, help=summary, description=summary)
        parser.set_defaults(handler=handler)
        if json:
            parser.add_argument("--json", action="store_true", help="Print JSON.")
        for setting in map(SETTINGS.__getitem__, settings):
            facts = [" or ".join(setting.variables)]
            if setting.default:
                facts.append(f"default {setting.default}")
            # As with NVIDIA's plugin, a switch stands alone or takes =true or =false.
            switch: dict[str, Any] = {"nargs": "?", "const": "true"} if setting.type is bool else {}
            parser.add_argument(
                *setting.flags,
                dest=setting.name,
                metavar=setting.option.metavar,
                help=f"{setting.option.help} [{'; '.join(facts)}]",
                **switch,
            )
        return parser


def settings_of(call: argparse.Namespace) -> Settings:
    """Only the settings that the command takes are read, so another's bad value is no obstacle."""
    flags = {name: value for name, value in vars(call).items() if name in SETTINGS}
    return resolve_settings(flags, os.environ)


def build_parser() -> Parser:
    parser = Parser(prog="gpulet", description="NVIDIA GPUs for Kubernetes pods.")
    parser.add_argument("--version", action="version", version=f"gpulet {__version__}")
    commands = Commands(parser)
    commands.add("agent", "agent:run", "Serve this node's GPUs to the kubelet.", SETTINGS)
    commands.add("status", "status:run", "Show GPUs, resources, health and topology.", json=True)
    commands.add("demo", "demo:run", "Tour the agent on a simulated node.", ())
    snapshot = commands.add(
        "snapshot", "snapshot:run", "Record this node as a profile.", NODE_SETTINGS, json=True
    )
    snapshot.add_argument("file", nargs="?", metavar="FILE", help="Default: standard output.")
    _add_sim(commands.group("sim", "Inject and clear faults in a simulated node."))
    return parser


def _add_sim(commands: Commands) -> None:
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
