"""Phrases and diffs that several findings use."""

from collections.abc import Sequence

import msgspec


def some(names: Sequence[str], most: int = 3) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {resource}" for resource, count in counts.items())


def as_json(value: object) -> str:
    """Which is YAML too, so it also quotes a value in a diff."""
    return msgspec.json.encode(value).decode()


def spec_diff(*lines: str) -> str:
    """A change to a pod's manifest or template, since little of a pod can be patched."""
    return "\n".join(["  spec:", *(line.replace("\n", " ") for line in lines)])


def container_diff(container: str, *lines: str, is_init: bool = False) -> str:
    nested = (f"{line[0]}     {line[1:]}" for line in lines)
    section = "initContainers" if is_init else "containers"
    return spec_diff(f"    {section}:", f"    - name: {container}", *nested)
