"""What each XID, the driver's error code, says about the GPU that raised it."""


def _codes(spans: str) -> frozenset[int]:
    bounds = (span.split("-") for span in spans.split())
    return frozenset(code for ends in bounds for code in range(int(ends[0]), int(ends[-1]) + 1))


APPLICATION = _codes("8 11 13 25 31 32 39-41 60 68-72 75-77 80 82-86 88 89 94 96-105 126-135 139")
INFORMATIONAL = _codes(
    "14 37 38 43-45 63 66 67 92 93 106-108 121 137 141 152 153 157 160-165 171 172"
)


def is_fatal(code: int) -> bool:
    """A code that is not known to be harmless takes the GPU out of service."""
    return code not in APPLICATION and code not in INFORMATIONAL
