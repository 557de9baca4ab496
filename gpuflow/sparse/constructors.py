"""`gf.csr` and `gf.csr_from_rows`: where a matrix comes from."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Shape
from gpuflow_workers.contract.ops.products import checked_format

from ..array.hosts import is_lazy
from ..engine.data import Stored
from ..engine.engine import current_backend
from ..split import MatrixSplit
from ..trace.values import engine_of
from . import intake, recipes
from .matrix import Matrix, as_sparse, of_sparse, reformatted
from .patterns import Pattern
from .sources import canonical_csr, is_sparse
from .valued import Sparse


def csr(
    source: Any,
    *,
    shape: Shape | None = None,
    split: MatrixSplit | None = None,
    format: str | None = None,
) -> Matrix:
    """A matrix split by rows over the current engine's workers. `source` is not changed or kept.

    `source` is a sparse matrix of SciPy, CuPy or the `sparse` package, a dense array, a file's path
    or URL, or `(data, (row, col))` in any order. Duplicates are summed. Bad indices, NaN and
    infinity raise `gf.InputError`. `data` may be a `gf.Array`, also a traced one, as when finite
    elements are assembled in a loop.

    The default split balances cost. A pair of splits is that of the rows and that of the vectors
    that the matrix multiplies.

    These never pass through this process: a list of row blocks as Dask futures or delayed values, a
    two-dimensional Dask array, and `(data, (row, col))` as Dask arrays or series. A CuPy matrix on
    the engine's GPU never visits the host, though the indices of a small one may when it gets a
    format.

    `format` is "auto", for gpuflow's own formats, or "cusparse". By default a `gf.Matrix` keeps its
    format, and any other source takes `gpuflow.format` from Dask's config.

    >>> gf.csr(([1.0, 2.0, 3.0], ([0, 1, 1], [0, 2, 2])), shape=(2, 3))
    <gpuflow.Matrix float64[2, 3], 2 entries>
    """
    in_format = _formatter(format)
    return in_format(_from_source(source, None if shape is None else checked_shape(shape), split))


def _from_source(source: Any, shape: Shape | None, split: MatrixSplit | None) -> Matrix:
    if isinstance(source, Matrix):
        if shape not in (None, source.shape):
            raise InputError(f"the matrix's shape is {source.shape}, not {shape}")
        return source if split is None else of_sparse(_resplit(as_sparse(source), split))
    match source:
        case tuple((data, coords)) if _are_stacked_coords(data, coords):
            source = data, (coords[0], coords[1])
    match source:
        case tuple((data, (row, column))):
            triples = data, row, column
            if intake.stays_on_devices(*triples) or intake.are_worth_sending(*triples):
                return of_sparse(intake.assemble(*triples, shape, split))
    if not _comes_in_parts(source):
        return of_sparse(intake.taken_in(source, shape, split))
    from .dask_sources import store_lazy

    kept = _unshared(source) if current_backend().client else source
    matrix = new_matrix(store_lazy, kept, shape, split=split)
    as_sparse(matrix).keeps_order = not (isinstance(source, tuple) and type(source[-1]) is tuple)
    return matrix


def _are_stacked_coords(data: Any, coords: Any) -> bool:
    """SciPy also takes the rows and the columns as one array of two rows."""
    return getattr(coords, "ndim", None) == 2 and coords.shape[0] == 2 and np.ndim(data) == 1


def _resplit(own: Sparse, split: MatrixSplit) -> Sparse:
    engine_of([own.pattern.value])
    pattern = Pattern(own.pattern.stored, split)
    return Sparse(pattern, None if own.is_stored else own.values, own.format, own.keeps_order)


def borrowed_csr(source: Any) -> Matrix:
    """`gf.csr` of a sparse matrix, with no copy: it must not change while the result is in use."""
    return of_sparse(intake.borrowed(source))


def csr_from_rows(
    fn: Callable[[int, int], Any],
    shape: Shape,
    *,
    split: MatrixSplit | None = None,
    format: str | None = None,
) -> Matrix:
    """A matrix of which each worker makes its own rows, as `fn(start, stop)`.

    That returns `stop - start` rows of all the columns, as anything that `gf.csr` takes from this
    process. It must be pure: a CPU worker frees large rows once they are prepared, and calls it
    again if it needs them.

    >>> gf.csr_from_rows(lambda start, stop: np.eye(stop - start, 4, start), (4, 4))
    <gpuflow.Matrix float64[4, 4], 4 entries>
    """
    if not callable(fn):
        raise InputError(f"gf.csr_from_rows needs a function of (start, stop), not {fn!r}")
    shape, in_format = checked_shape(shape), _formatter(format)
    rows = partial(_checked_rows, fn, shape)
    rows.__name__ = getattr(fn, "__name__", repr(fn))  # type: ignore[attr-defined]
    return in_format(generated(rows, shape, split))


def generated(
    rows: Callable[[int, int], csr_array], shape: Shape, split: MatrixSplit | None = None
) -> Matrix:
    """A matrix from a function that makes new, canonical rows, which are not checked."""
    return new_matrix(recipes.generated, rows, shape, split=split)


def adopt(matrix: csr_array, split: MatrixSplit | None = None) -> Matrix:
    """A matrix from a canonical one, with no copy. Nothing else may change that."""
    return new_matrix(recipes.whole, matrix, split=split)


def new_matrix(
    recipe: Callable[..., Stored], *source: Any, split: MatrixSplit | None = None, **once: Any
) -> Matrix:
    return of_sparse(Sparse(intake.new_pattern(recipe, *source, split=split, **once)))


def _formatter(format: str | None) -> Callable[[Matrix], Matrix]:
    """A function that gives a matrix this format. A bad one is refused before rows are read."""
    if format is None:
        return lambda matrix: matrix
    return partial(reformatted, format=checked_format(format, current_backend().device == "cpu"))


def checked_shape(shape: Any) -> Shape:
    try:
        rows, columns = map(operator.index, shape)
        if min(rows, columns) >= 0:
            return rows, columns
    except (TypeError, ValueError):
        pass
    raise InputError(f"a matrix's shape is two whole numbers of 0 or more, not {shape!r}")


def _comes_in_parts(source: Any) -> bool:
    match source:
        case tuple((data, (row, column))):
            return any(map(is_lazy, (data, row, column)))
        case list() | tuple():
            return any(is_lazy(block) or is_sparse(block) for block in source)
    return is_lazy(source)


def _unshared(source: Any) -> Any:
    """Copies a source, which a cluster's engine keeps in order to make the matrix again."""
    if isinstance(source, list | tuple):
        return (tuple if isinstance(source, tuple) else list)(map(_unshared, source))
    return source.copy() if is_sparse(source) or isinstance(source, np.ndarray) else source


def _checked_rows(fn: Callable[[int, int], Any], shape: Shape, start: int, stop: int) -> csr_array:
    if start == stop:  # bool leaves the dtype to the other ranks
        return csr_array((0, shape[1]), dtype=bool if shape[0] else float)
    rows = fn(start, stop)
    try:
        return canonical_csr(rows, (stop - start, shape[1]), start)
    except InputError as error:
        raise InputError(f"rows {start} to {stop} of gf.csr_from_rows: {error}") from error
