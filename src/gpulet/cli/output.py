"""What commands print: lines, tables and JSON."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from gpulet.model.base import indented_json
from gpulet.system.logs import printable

if TYPE_CHECKING:
    from rich.style import StyleType
    from rich.text import Text

COLUMN_GAP = 2


def to_json(value: object) -> str:
    return indented_json(value).decode()


def print_line(text: str) -> None:
    print(printable(text))


def print_note(text: str) -> None:
    """On standard error, so that it stays out of what a script reads."""
    print(f"gpulet: {printable(text)}", file=sys.stderr)


def styled(text: str, style: str = "") -> "Text":
    """Plain text whatever it holds: no markup, no control characters."""
    from rich.text import Text

    return Text(printable(text), style)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Never wraps or cuts a cell, so that a UUID can be copied and a line searched."""
    from rich.cells import cell_len
    from rich.console import Console
    from rich.text import Text

    # Rich's own tables take 50 microseconds a cell, and the links of 64 GPUs are 4,096 cells.
    def text_and_style(cell: object) -> tuple[str, "StyleType"]:
        if isinstance(cell, Text):
            return cell.plain, cell.style
        return "-" if cell is None else printable(str(cell)), ""

    titles = [styled(heading.upper(), "bold") for heading in headings]
    table = [list(map(text_and_style, row)) for row in (titles, *rows)]
    widths = [max(cell_len(text) for text, _ in column) for column in zip(*table, strict=True)]
    console = Console()
    for row in table:
        line = Text()
        for (text, style), width in zip(row, widths, strict=True):
            line.append(text, style).append(" " * (width - cell_len(text) + COLUMN_GAP))
        line.rstrip()
        with console.capture() as capture:
            console.print(line, soft_wrap=True)
        print(capture.get(), end="")
