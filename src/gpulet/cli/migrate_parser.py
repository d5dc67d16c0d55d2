"""The arguments of `gpulet migrate`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpulet.cli.parser import Commands


def add_migrate_command(commands: "Commands") -> None:
    summary = "Print gpulet's Helm values for an installation of NVIDIA's, and how to hand over."
    migrate = commands.add("migrate", "migrate:run", summary, (), json=True)
    migrate.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="A ClusterPolicy, the plugin's DaemonSet, or the values of either of NVIDIA's charts; "
        "- for standard input. Default: find them in the cluster, which is only read.",
    )
    migrate.add_argument(
        "--chart", choices=("operator", "plugin"), help="Whose values they are, if no key tells."
    )
    migrate.add_argument(
        "-n", "--namespace", dest="nvidia_namespace", metavar="NAME", help="That of NVIDIA's pods."
    )
    migrate.add_argument(
        "--kubeconfig", dest="kubeconfig_file", metavar="FILE", help="As kubectl takes it."
    )
    migrate.add_argument("--context", metavar="NAME", help="Likewise.")
