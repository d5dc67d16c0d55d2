"""Profiles as files: the built-in ones, and snapshots of real nodes."""

import json
from pathlib import Path

import msgspec
import yaml

from gpulet.config.documents import read_document
from gpulet.errors import InputError, suggest
from gpulet.sim.mig_layout import initial_states
from gpulet.sim.profile import Profile

BUILT_IN_DIR = Path(__file__).parent / "profiles"


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN_DIR.glob("*.yaml"))


def load_profile(name_or_path: str) -> Profile:
    if name_or_path in built_in_names():
        return _read(BUILT_IN_DIR / f"{name_or_path}.yaml")
    if "/" in name_or_path or "." in name_or_path or Path(name_or_path).is_file():
        return _read(Path(name_or_path))
    raise InputError(
        f"there is no profile {name_or_path!r}; {suggest(name_or_path, built_in_names())}"
    )


def _read(path: Path) -> Profile:
    profile = read_document(path, Profile)
    try:
        initial_states(profile)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return profile


def to_yaml(profile: Profile) -> str:
    document = json.loads(msgspec.json.encode(profile))
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=100)
