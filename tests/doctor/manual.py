"""The manual's tables. `python -m tests.doctor.manual` writes them anew."""

from pathlib import Path

from gpulet.doctor import catalogue
from gpulet.doctor.node import catalogue as node_catalogue

PAGE = Path(__file__).parents[2] / "docs/troubleshooting.md"
MARKER = "<!-- The rest is written by `python -m tests.doctor.manual`. -->\n"


def section(title, headings, rows):
    lines = ["| " + " | ".join(row) + " |" for row in (headings, ["---"] * len(headings), *rows)]
    return f"\n## {title}\n\n" + "\n".join(lines) + "\n"


def page():
    afar = [(f"`{id}`", f"{cause.summary}.") for id, cause in catalogue.CHECKS.items()]
    near = [(f"`{id}`", cause) for id, cause in node_catalogue.CHECKS.items()]
    missed = catalogue.NOT_DETECTED | node_catalogue.NOT_DETECTED
    return (
        PAGE.read_text().partition(MARKER)[0]
        + MARKER
        + section("Findings from the API server", ("ID", "Cause"), afar)
        + section("Findings from a node", ("ID", "Cause"), near)
        + section("Not detected", ("Cause", "Why"), missed.items())
    )


if __name__ == "__main__":
    PAGE.write_text(page())
