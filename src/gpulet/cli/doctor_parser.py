"""The arguments of `gpulet doctor`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpulet.cli.parser import Commands

KUBELET_SETTINGS = ("kubelet_socket", "pod_resources_socket", "cdi_spec_dir")


def add_doctor_command(commands: "Commands", node_settings: Iterable[str]) -> None:
    summary = "Explain why a pod has no GPU, or the wrong ones. It only reads."
    settings = ("state_dir", "node_name", *KUBELET_SETTINGS, *node_settings)
    doctor = commands.add("doctor", "doctor:run", summary, settings, json=True)
    doctor.usage = "%(prog)s [FLAG...] [POD | KIND/NAME]"
    doctor.add_argument(
        "target",
        nargs="?",
        metavar="POD",
        help="A pod, or a node, deployment, statefulset, daemonset, replicaset or job as "
        "KIND/NAME. Default: the whole cluster, and this node if it is one.",
    )
    doctor.add_argument(
        "-n", "--namespace", dest="pod_namespace", metavar="NAME", help="Default: the context's."
    )
    doctor.add_argument(
        "--kubeconfig",
        dest="kubeconfig_file",
        metavar="FILE",
        help="Default: $KUBECONFIG, or ~/.kube/config.",
    )
    doctor.add_argument("--context", metavar="NAME", help="Default: the current context.")
    doctor.add_argument("--bundle", metavar="FILE", help="Also write a .tar.gz for a bug report.")
