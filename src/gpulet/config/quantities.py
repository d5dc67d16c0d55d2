"""Kubernetes' way of writing amounts, such as 500m and 4Gi."""

import functools
import re

UNIT = 1000
"""Amounts are in thousandths, so that sums of millicores are exact."""

# With DOTALL the rest always matches. Without, a line break after many digits takes quadratic time.
QUANTITY = re.compile(r"([+-]?[\d.]+(?:[eE][+-]?\d+)?)(.*)", re.DOTALL)
MULTIPLES = {
    **{name: 1000.0**power for power, name in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{name}i": 1024.0**power for power, name in enumerate("KMGTPE", 1)},
}


@functools.lru_cache(maxsize=4096)
def amount(quantity: str) -> int:
    parts = QUANTITY.fullmatch(quantity)
    try:
        return round(float(parts[1]) * MULTIPLES[parts[2]] * UNIT) if parts else 0
    except (KeyError, OverflowError, ValueError):
        return 0
