"""Makes a canonical CSR matrix of our own from a user's, or says what is wrong with it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from ..devices.local import is_cupy
from ..dtypes import supported
from ..errors import InputError
from ..ir import Shape
from ..splits import MOST_ROWS
from .block import assembled, row_of


def sparse_copy(source: Any) -> sparse.sparray:
    source = source.get() if is_cupy(source) else source
    if not sparse.issparse(source):
        raise TypeError("it is not a SciPy or CuPy sparse matrix")
    return source.copy()


def canonical(
    source: Any,
    shape: Shape | None = None,
    first_row: int = 0,
    own_copy: Callable[[Any], sparse.sparray] = sparse_copy,
) -> sparse.csr_array:
    """Sorted, with duplicates summed, and sharing no memory with `source`."""
    try:
        matrix = own_copy(source)
        if matrix.ndim != 2 or (shape is not None and matrix.shape != tuple(shape)):
            raise ValueError(f"its shape is {matrix.shape}, not {shape or 'two-dimensional'}")
        if matrix.shape[0] > MOST_ROWS:
            raise ValueError(f"its shape {matrix.shape} is past the limit of {MOST_ROWS:,} rows")
        check_indices(matrix)
        matrix = sparse.csr_array(matrix, dtype=supported(matrix.dtype))
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(
            f"cannot make a matrix of this {type(source).__name__}: {error}"
        ) from error
    matrix.sum_duplicates()
    require_finite(matrix, first_row)
    return assembled(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1])


def check_indices(matrix: sparse.sparray) -> None:
    """SciPy's conversions write through a compressed format's indices, and crash on bad ones."""
    if hasattr(matrix, "indptr"):
        if (np.diff(matrix.indptr) < 0).any():  # SciPy lets this pass if it ends at 0
            raise ValueError("indptr must be a non-decreasing sequence")
        matrix.check_format(full_check=True)


def require_finite(rows: sparse.csr_array, first_row: int = 0) -> None:
    if not np.isfinite(rows.data).all():
        entry = int(np.argmin(np.isfinite(rows.data)))
        place = f"row {first_row + row_of(rows, entry)}, column {rows.indices[entry]}"
        raise InputError(f"the matrix has {rows.data[entry]} at {place}")
