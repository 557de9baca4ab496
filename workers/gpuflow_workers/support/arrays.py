"""What NumPy's and CuPy's arrays have in common."""

from typing import Any

LARGE_BYTES = 1 << 20
"""A smaller array takes less time to copy than to hand to a thread."""


def is_cupy(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("cupy", "cupyx")
