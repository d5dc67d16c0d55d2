"""Packs a folder as a one-layer image archive that `ctr images import` reads."""

import argparse
import hashlib
import io
import json
import tarfile
from pathlib import Path

# A container's first process gets no signal that it does not handle, so a bare sleep would make
# every pod deletion wait out its grace period.
IDLE_UNTIL_TERMINATED = ["/bin/sh", "-c", "trap 'exit 0' TERM; sleep inf & wait"]


def owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = "root"
    return entry


def layer_of(root: Path) -> bytes:
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        tar.add(root, arcname=".", filter=owned_by_root)
    return layer.getvalue()


def pack(root: Path, archive: Path, tag: str, environment: list[str]) -> None:
    layer = layer_of(root)
    config = {
        "os": "linux",
        "architecture": "amd64",
        "config": {"Cmd": IDLE_UNTIL_TERMINATED, "Env": environment},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"RepoTags": [tag], "Config": "config.json", "Layers": ["layer.tar"]}]
    members = {
        "manifest.json": json.dumps(manifest).encode(),
        "config.json": json.dumps(config).encode(),
        "layer.tar": layer,
    }
    with tarfile.open(archive, "w") as tar:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("archive", type=Path)
    parser.add_argument("tag")
    parser.add_argument("environment", nargs="*", metavar="VARIABLE=VALUE")
    pack(**vars(parser.parse_args()))
