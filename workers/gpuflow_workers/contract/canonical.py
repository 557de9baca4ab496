"""Makes a canonical CSR matrix from a user's, or says what is wrong with it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from ..support.arrays import is_cupy
from ..support.threaded import in_runs, saturated
from .csr import assembled, nbytes, row_of
from .dtypes import DTYPES, supported
from .errors import InputError
from .ir import Shape
from .splits import MOST_ROWS

WORTH_A_KERNEL = 1 << 22
"""From this many bytes, a device checks a matrix. The host checks less in about a millisecond."""
_INDEX_DTYPES = np.dtype(np.int32), np.dtype(np.int64)


def _on_host(source: Any) -> sparse.sparray:
    source = source.get() if is_cupy(source) else source
    if not sparse.issparse(source):
        raise TypeError("it is not a SciPy or CuPy sparse matrix")
    return source


def canonical(
    source: Any,
    shape: Shape | None = None,
    first_row: int = 0,
    as_scipy: Callable[[Any], sparse.sparray] = _on_host,
    copy: bool = True,
    on_reordering: Callable[[], object] = tuple,
) -> sparse.csr_array:
    """Returns sorted CSR with duplicates summed. With `copy`, it shares no memory with `source`.

    `as_scipy` returns `source` itself, or a new matrix that shares nothing with it.
    `on_reordering` is called if that matrix holds a vector of values in another order.
    """
    try:
        matrix = as_scipy(source)
        if matrix.ndim != 2 or (shape is not None and matrix.shape != tuple(shape)):
            raise ValueError(f"its shape is {matrix.shape}, not {shape or 'two-dimensional'}")
        if matrix.shape[0] > MOST_ROWS:
            raise ValueError(f"its shape {matrix.shape} is past the limit of {MOST_ROWS:,} rows")
        if not _is_sound(matrix):
            matrix = matrix.copy() if matrix is source else matrix
            check_indices(matrix)
            if matrix.format in ("csr", "csc", "coo") and not _is_in_order(matrix):
                on_reordering()
            matrix = _repaired(matrix, first_row)
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(
            f"cannot make a matrix of this {type(source).__name__}: {error}"
        ) from error
    arrays = matrix.data, matrix.indices, matrix.indptr
    return assembled(*arrays, matrix.shape[1], copy and matrix is source)


def unchecked(matrix: sparse.sparray) -> sparse.csr_array | None:
    """A matrix's rows, unchecked, if they are large and fit for a device to check."""
    if not _is_laid_out(matrix) or nbytes(matrix) < WORTH_A_KERNEL:
        return None
    if max(matrix.nnz, *matrix.shape) > MOST_ROWS:
        return None
    indices, indptr = saturated(matrix.indices), saturated(matrix.indptr)
    return assembled(matrix.data, indices, indptr, matrix.shape[1])


def _is_sound(matrix: sparse.sparray) -> bool:
    """Whether a matrix is canonical CSR, and finite.

    It ignores SciPy's flags, which may be stale.
    """
    return _is_laid_out(matrix) and all(
        in_runs(partial(_are_sound, matrix), matrix.shape[0], nbytes(matrix))
    )


def _is_laid_out(matrix: sparse.sparray) -> bool:
    """Whether it is CSR, in arrays of the right dtypes and lengths."""
    if matrix.format != "csr":
        return False
    data, indices, indptr, rows = matrix.data, matrix.indices, matrix.indptr, matrix.shape[0]
    return (
        all(type(array) is np.ndarray and array.ndim == 1 for array in (data, indices, indptr))
        and data.dtype in DTYPES
        and indices.dtype in _INDEX_DTYPES
        and indptr.dtype in _INDEX_DTYPES
        and len(indptr) == rows + 1
        and indptr[0] == 0
        and indptr[-1] == len(indices) == len(data)
    )


def _are_sound(matrix: sparse.csr_array, rows: slice) -> bool:
    bounds = matrix.indptr[rows.start : rows.stop + 1]
    if bounds[0] < 0 or bounds[-1] > len(matrix.data) or _falls(bounds):
        return False
    own = slice(bounds[0], bounds[-1])
    if not len(columns := matrix.indices[own]):
        return True
    is_in_order = np.empty(len(columns) + 1, bool)
    np.greater(columns[1:], columns[:-1], out=is_in_order[1:-1])
    is_in_order[np.subtract(bounds, own.start, dtype=np.intp)] = True  # a row starts anywhere
    return bool(
        is_in_order.all()
        and columns.min() >= 0
        and int(columns.max()) < matrix.shape[1]
        and np.isfinite(matrix.data[own]).all()
    )


def _falls(bounds: np.ndarray) -> bool:
    return bool((bounds[1:] < bounds[:-1]).any())


def _is_in_order(matrix: sparse.sparray) -> bool:
    """Whether its entries come by row and then by column, and each once."""
    if matrix.format == "coo":
        row, column = matrix.coords
    else:
        if matrix.format == "csc" and _falls(matrix.indices[: matrix.nnz]):
            return False
        major = np.repeat(np.arange(len(matrix.indptr) - 1), np.diff(matrix.indptr))
        pair = major, matrix.indices[: len(major)]
        row, column = pair if matrix.format == "csr" else pair[::-1]
    if _falls(row):
        return False
    return bool(((row[1:] > row[:-1]) | (column[1:] > column[:-1])).all())


def _repaired(matrix: sparse.sparray, first_row: int) -> sparse.csr_array:
    """Converts to canonical CSR in a supported dtype, and may change `matrix` in doing so."""
    dtype = supported(matrix.dtype)
    if matrix.format == "coo":  # SciPy would sum its duplicates before it widens them
        matrix.data = matrix.data.astype(dtype, copy=False)
    rows = sparse.csr_array(matrix, dtype=dtype)
    rows.sum_duplicates()
    require_finite(rows, first_row)
    return rows


def check_indices(matrix: sparse.sparray) -> None:
    """Raises if a compressed format's indices are bad, since SciPy's conversions would crash."""
    if hasattr(matrix, "indptr"):
        if _falls(matrix.indptr):  # SciPy lets this pass if it ends at 0, or its step overflows
            raise ValueError("indptr must be a non-decreasing sequence")
        matrix.check_format(full_check=True)


def require_finite(rows: sparse.csr_array, first_row: int = 0) -> None:
    data = rows.data
    if not all(in_runs(lambda run: np.isfinite(data[run]).all(), len(data), data.nbytes)):
        entry = int(np.argmin(np.isfinite(data)))
        place = f"row {first_row + row_of(rows, entry)}, column {rows.indices[entry]}"
        raise InputError(f"the matrix has {data[entry]} at {place}")
