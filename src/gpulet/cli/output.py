"""Tables and JSON on standard output."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec

from gpulet.system.logs import printable

if TYPE_CHECKING:
    from rich.text import Text


def to_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=2).decode() + "\n"


def print_line(text: str) -> None:
    print(printable(text))


def styled(text: str, style: str = "") -> "Text":
    """Plain text whatever it holds: no markup, no control characters."""
    from rich.text import Text

    return Text(printable(text), style)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Never wraps or cuts a cell, so that a UUID can be copied and a line searched."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*map(str.upper, headings), box=None, pad_edge=False)
    for row in rows:
        cells = ("-" if cell is None else cell for cell in row)
        table.add_row(*(cell if isinstance(cell, Text) else styled(str(cell)) for cell in cells))
    console = Console(width=10_000)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
