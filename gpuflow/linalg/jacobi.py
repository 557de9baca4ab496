"""The Jacobi preconditioner."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuflow_workers.errors import InputError

from ..graph.array import Array
from ..graph.constructors import csr
from ..graph.creation import arange
from ..graph.sync import check, known, sync_in

_ZERO = "Jacobi divides by the diagonal, which is zero"


def jacobi(A: Any) -> Callable[[Array], Array]:
    """Division by A's diagonal, for a solver's `M`. `M="jacobi"` builds it anew for each solve."""
    if callable(A):
        raise InputError("Jacobi needs the diagonal of a matrix, and A is a function")
    diagonal = csr(A).diagonal()
    n = len(diagonal)
    first_zero: Any = np.where(diagonal == 0, arange(n), n).min() if n else sync_in(n)
    facts = known(first_zero, diagonal.imag.any())
    if facts is None:
        diagonal = check(first_zero == n, diagonal, InputError(f"{_ZERO} in some row"))
    elif facts[0] < n:
        raise InputError(f"{_ZERO} in row {facts[0]} (from 0)")
    elif not facts[1]:  # a Hermitian matrix has a real diagonal, which is half the bytes to read
        diagonal = diagonal.real
    inverse = 1 / diagonal
    return lambda r: inverse * r
