"""Every setting of the agent, declared once: its type, default, flag, variable and help."""

import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from gpulet.errors import InputError, suggest

TRUTH_VALUES = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


@dataclass(frozen=True)
class Option:
    flags: str
    variables: str
    metavar: str
    help: str


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    nvidia_driver_root: Annotated[
        str | None,
        Option(
            "nvidia-driver-root driver-root",
            "NVIDIA_DRIVER_ROOT",
            "DIR",
            "The driver's root on the host. With no root given, the agent finds it.",
        ),
    ] = None
    container_driver_root: Annotated[
        str | None,
        Option(
            "container-driver-root driver-root-ctr-path",
            "CONTAINER_DRIVER_ROOT DRIVER_ROOT_CTR_PATH",
            "DIR",
            "The driver's root as the agent sees it.",
        ),
    ] = None
    host_root: Annotated[
        str,
        Option("host-root", "GPULET_HOST_ROOT", "DIR", "The host's / as the agent sees it."),
    ] = "/"
    device_list_strategy: Annotated[
        Literal["native"],
        Option(
            "device-list-strategy",
            "DEVICE_LIST_STRATEGY",
            "STRATEGY",
            "How a container is given its GPUs.",
        ),
    ] = "native"
    fail_on_init_error: Annotated[
        bool,
        Option(
            "fail-on-init-error",
            "FAIL_ON_INIT_ERROR",
            "BOOL",
            "Exit if the driver is unusable at start, instead of waiting for it.",
        ),
    ] = False
    kubelet_socket: Annotated[
        str,
        Option(
            "kubelet-socket",
            "KUBELET_SOCKET",
            "PATH",
            "The kubelet's registration socket. The agent's own sockets go beside it.",
        ),
    ] = "/var/lib/kubelet/device-plugins/kubelet.sock"
    pod_resources_socket: Annotated[
        str,
        Option(
            "pod-resources-socket",
            "POD_RESOURCES_SOCKET",
            "PATH",
            "The kubelet's pod resources socket.",
        ),
    ] = "/var/lib/kubelet/pod-resources/kubelet.sock"
    state_dir: Annotated[
        str,
        Option(
            "state-dir",
            "GPULET_STATE_DIR",
            "DIR",
            "The agent's state folder: the same path on the host and in the agent's pod.",
        ),
    ] = "/var/lib/gpulet"
    http_address: Annotated[
        str,
        Option(
            "http-address",
            "GPULET_HTTP_ADDRESS",
            "HOST:PORT",
            "Where the read-only HTTP endpoints listen.",
        ),
    ] = ":9400"
    simulate: Annotated[
        str | None,
        Option(
            "simulate",
            "GPULET_SIMULATE",
            "PROFILE",
            "Use a built-in node or a snapshot file in place of the driver.",
        ),
    ] = None


@dataclass(frozen=True)
class Setting:
    """One field of `Settings`, taken apart."""

    name: str
    type: Any
    default: object
    option: Option

    @property
    def flags(self) -> list[str]:
        return [f"--{name}" for name in self.option.flags.split()]

    @property
    def variables(self) -> list[str]:
        return self.option.variables.split()

    def parse(self, text: str, source: str) -> object:
        choices: Mapping[str, object]
        if self.type is bool:
            choices, text = TRUTH_VALUES, text.lower()
        elif typing.get_origin(self.type) is Literal:
            choices = {choice: choice for choice in typing.get_args(self.type)}
        else:
            return text
        if text not in choices:
            raise InputError(f"{source}: {text!r} is not a valid value; {suggest(text, choices)}")
        return choices[text]


SETTINGS = {
    field.name: Setting(field.name, field.type.__origin__, field.default, *field.type.__metadata__)
    for field in msgspec.structs.fields(Settings)
}


def resolve_settings(flags: Mapping[str, str | None], environ: Mapping[str, str]) -> Settings:
    """Resolves the settings that `flags` names: a flag beats a variable, which beats the default.

    An empty value counts as unset.
    """
    values: dict[str, Any] = {}
    for name, flag in flags.items():
        setting = SETTINGS[name]
        sources = {setting.flags[0]: flag}
        sources |= {variable: environ.get(variable) for variable in setting.variables}
        for source, text in sources.items():
            if text:
                values[name] = setting.parse(text, source)
                break
    return Settings(**values)
