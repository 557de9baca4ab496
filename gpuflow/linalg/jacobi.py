"""The Jacobi preconditioner."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuflow_workers.errors import InputError

from ..graph.array import Array
from ..graph.matrix import csr, host_csr
from ..graph.sync import sync_in


def jacobi(A: Any) -> Callable[[Array], Array]:
    """Division by A's diagonal, for a solver's `M`. `M="jacobi"` builds it anew for each solve."""
    if callable(A):
        raise InputError("Jacobi needs the diagonal of a matrix, and A is a function")
    diagonal = host_csr(csr(A)).diagonal()
    if not diagonal.all():
        row = int(np.argmin(diagonal != 0))
        raise InputError(f"Jacobi divides by the diagonal, which is zero in row {row} (from 0)")
    # A Hermitian matrix has a real diagonal, which is half the bytes to read.
    inverse = sync_in(1 / (diagonal if diagonal.imag.any() else diagonal.real))
    return lambda r: inverse * r
