"""The logs of each node's kubelet, containerd and agents, as lines with their times."""

import re
from datetime import UTC, datetime


class Logs:
    """Holds the agents' log files open, since the kubelet deletes them with their pods."""

    def __init__(self, nodes):
        self._nodes = {node.name: node for node in nodes}
        self._agent_files = {node.name: {} for node in nodes}

    def open_new_files(self):
        for name, node in self._nodes.items():
            files = self._agent_files[name]
            try:
                for path in node.path("/var/log/pods").glob("kube-system_gpulet-*/*/*.log"):
                    if path not in files:
                        files[path] = path.open(errors="replace")
            except FileNotFoundError:
                continue  # A pod went meanwhile. The next call finds the others.

    def close(self):
        for files in self._agent_files.values():
            for file in files.values():
                file.close()

    def lines(self, node_name):
        """Each line's time, source and text, in order of time."""
        return sorted([*self._agent_lines(node_name), *self._service_lines(node_name)])

    def _agent_lines(self, node_name):
        for path, file in self._agent_files[node_name].items():
            file.seek(0)
            pod_name = path.parents[1].name.split("_")[1]
            for stamp, text in re.findall(r"^(\S+) std\w+ [FP] (.*)", file.read(), re.MULTILINE):
                yield datetime.fromisoformat(stamp).timestamp(), pod_name, text

    def _service_lines(self, node_name):
        folder = self._nodes[node_name].folder / "logs"
        year = datetime.now(UTC).year
        kubelet = (folder / "kubelet.log").read_text(errors="replace")
        for stamp, text in re.findall(r"^[IWEF](\d{4} \S+) +\d+ (.*)", kubelet, re.MULTILINE):
            when = datetime.strptime(f"{year}{stamp}", "%Y%m%d %H:%M:%S.%f")
            yield when.timestamp(), "kubelet", text
        containerd = (folder / "containerd.log").read_text(errors="replace")
        for stamp, text in re.findall(r'^time="(\S+)" (.*)', containerd, re.MULTILINE):
            yield datetime.fromisoformat(stamp).timestamp(), "containerd", text


def clock(when):
    return datetime.fromtimestamp(when).strftime("%H:%M:%S.%f")[:-3]


def show(line):
    when, source, text = line
    return f"{clock(when)} {source}: {text}"
