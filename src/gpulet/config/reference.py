"""The manual's table of settings."""

import itertools

from gpulet.config.options import Option
from gpulet.config.settings import IGNORED, SETTINGS


def settings_reference() -> str:
    lines = ["# Settings", "", "`make schema` generates this page. See [configuration](config.md)."]
    for group, options in itertools.groupby(SETTINGS.values(), lambda option: option.group):
        lines += _table(group[0].upper() + group[1:], "Meaning", list(options))
    lines += _table("Accepted and ignored", "Why", list(IGNORED.values()))
    return "\n".join(lines) + "\n"


def _table(title: str, last_heading: str, options: list[Option]) -> list[str]:
    rows = [
        f"| {_code(*o.flags, *o.variables)} | {_code(o.key)} | {o.description} |" for o in options
    ]
    head = [f"| Flags and variables | Config key | {last_heading} |", "|---|---|---|"]
    return ["", f"## {title}", "", *head, *rows]


def _code(*names: str | None) -> str:
    return " ".join(f"`{name}`" for name in names if name)
