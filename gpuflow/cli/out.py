"""Writes the `--out` file."""

import sys
from pathlib import Path
from typing import Any

from ..io.output import write_vector


def write_out(path: str, values: Any, converged: bool, ids: Any = None) -> None:
    """A result that has not converged never replaces a file, which may hold one that did."""
    if converged or not Path(path).expanduser().exists():
        write_vector(path, values, ids)
    else:
        print(f"gpuflow: not converged, so {path} is kept as it was", file=sys.stderr)
