"""Every command and flag. A handler is named, not imported, so that no command pays for another."""

import argparse
import itertools
import os
from collections.abc import Iterable
from typing import Any, NoReturn

from gpulet import __version__
from gpulet.cli.cdi_parser import add_cdi_commands
from gpulet.cli.doctor_parser import add_doctor_command
from gpulet.cli.mig_parser import add_mig_commands
from gpulet.cli.migrate_parser import add_migrate_command
from gpulet.cli.sim_parser import add_sim_commands
from gpulet.config.options import TRUTH_VALUES, Option
from gpulet.config.resolve import Given, read_given
from gpulet.config.settings import IGNORED, OPTIONS, Settings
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
        groups = {}
        for option in map(OPTIONS.__getitem__, settings):
            if option.group not in groups:
                groups[option.group] = parser.add_argument_group(option.group)
            groups[option.group].add_argument(*option.flags, **_argument(option))
        return parser


def _argument(option: Option) -> dict[str, Any]:
    names = ", ".join([*option.variables, *filter(None, [option.key])])
    help = option.description + (f" [{names}]" if names else "")
    argument: dict[str, Any] = {
        "dest": option.name,
        "metavar": "LIST" if option.is_list else "VALUE",
        "help": argparse.SUPPRESS if option.name in IGNORED else help,
    }
    if option.type is bool:
        argument["metavar"] = "[BOOL]"
    elif option.is_list:
        argument["action"] = _JoinWithCommas
    return argument


class _JoinWithCommas(argparse.Action):
    def __call__(self, _: Any, call: argparse.Namespace, value: Any, __: Any = None) -> None:
        setattr(call, self.dest, ",".join(filter(None, [getattr(call, self.dest), value])))


def go_style(arguments: list[str]) -> list[str]:
    """Takes flags as Go programs do: -flag for --flag, and a switch that stands alone."""
    if arguments[:1] not in (["agent"], ["config"]):
        return arguments  # Only these take the flags of NVIDIA's and GKE's programs.
    options = {flag: option for option in OPTIONS.values() for flag in option.flags}
    words = [
        f"-{word}" if word.startswith("-") and f"-{word.partition('=')[0]}" in options else word
        for word in arguments
    ]
    for position, (word, following) in enumerate(itertools.pairwise([*words, ""])):
        if word in options and options[word].type is bool and following.lower() not in TRUTH_VALUES:
            words[position] = f"{word}=true"
    return words


def given_in(call: argparse.Namespace) -> Given:
    flags = {name: value for name, value in vars(call).items() if name in OPTIONS}
    return read_given(flags, os.environ)


def settings_of(call: argparse.Namespace) -> Settings:
    return given_in(call).alone()


def build_parser() -> Parser:
    parser = Parser(prog="gpulet", description="NVIDIA GPUs for Kubernetes pods.")
    parser.add_argument("--version", action="version", version=f"gpulet {__version__}")
    commands = Commands(parser)
    agent = commands.add("agent", "agent:run", "Serve this node's GPUs to the kubelet.", OPTIONS)
    agent.usage = "%(prog)s [FLAG...]"
    commands.add(
        "mps",
        "mps:run",
        "Run the MPS control daemons that the agent asks for.",
        ("state_dir", *NODE_SETTINGS),
    )
    _add_operator(commands)
    config = commands.group("config", "Check a config file, or print its schema.")
    check = config.add(
        "check",
        "config:check",
        "Validate a file, and show what it makes of a node.",
        OPTIONS,
        json=True,
    )
    check.usage = "%(prog)s [FLAG...] FILE"
    check.add_argument("file", metavar="FILE")
    config.add("schema", "config:schema", "Print the config file's JSON Schema.", ())
    config.add("reference", "config:reference", "Print every setting, as Markdown.", ())
    summary = "Show GPUs, resources, health, holders and topology."
    status = commands.add("status", "status:run", summary, json=True)
    status.add_argument("--watch", action="store_true", help="Keep showing it.")
    add_doctor_command(commands, NODE_SETTINGS)
    add_migrate_command(commands)
    _add_gpu(commands.group("gpu", "Take a GPU out of service, or put it back."))
    add_mig_commands(commands.group("mig", "Give the GPUs a MIG layout by hand."), NODE_SETTINGS)
    add_cdi_commands(commands.group("cdi", "Describe the GPUs to Docker, Podman and others."))
    summary = "In a container, run a CUDA kernel on its GPU and check the result."
    commands.add("validate", "validate:run", summary, ())
    commands.add("demo", "demo:run", "Tour the agent on a simulated node.", ())
    snapshot = commands.add(
        "snapshot", "snapshot:run", "Record this node as a profile.", NODE_SETTINGS, json=True
    )
    snapshot.add_argument("file", nargs="?", metavar="FILE", help="Default: standard output.")
    add_sim_commands(commands.group("sim", "Inject and clear faults in a simulated node."))
    return parser


def _add_operator(commands: Commands) -> None:
    summary = "Reconcile a ClusterPolicy: configure the agents, and run and upgrade drivers."
    operator = commands.add("operator", "operator:run", summary, ("kubeconfig", "default_config"))
    for flag, default, help in (
        ("--release", "gpulet", "The name of the agent's DaemonSet. Default: gpulet"),
        ("--release-namespace", "kube-system", "Its namespace. Default: kube-system"),
        ("--config-map", "", "A ConfigMap of config files, for a policy that names none."),
    ):
        operator.add_argument(flag, default=default, metavar="NAME", help=help)


def _add_gpu(commands: Commands) -> None:
    for action, summary in (
        ("disable", "Withhold a GPU from new pods until it is enabled."),
        ("enable", "Undo disable."),
        ("clear", "Forget a GPU's faults, once it has been repaired."),
    ):
        command = commands.add(action, "gpu:run", summary)
        command.add_argument("gpu", metavar="GPU", help="An index, a UUID or a PCI address.")
        command.set_defaults(action=action)
