"""Pure functions from a node's evidence to findings, whose subject the judge fills in."""

from collections.abc import Iterable

from gpulet.model.findings import Finding, Severity

MAX_EVIDENCE = 5


def finding(
    id: str,
    summary: str,
    evidence: Iterable[str],
    remedy: str,
    fix: str | None = None,
    *,
    is_error: bool = True,
    symptom_of: tuple[str, ...] = (),
) -> Finding:
    lines = list(dict.fromkeys(evidence))
    if len(lines) > MAX_EVIDENCE:
        lines[MAX_EVIDENCE - 1 :] = [f"and {len(lines) - MAX_EVIDENCE + 1} more"]
    severity = Severity.ERROR if is_error else Severity.WARNING
    return Finding(id, severity, "", summary, tuple(lines), remedy, fix, symptom_of)
