"""`gf.sparse`: SciPy's builders of sparse arrays, on the devices.

Each takes what `gf.csr` does, and gives a `gf.Matrix`, whichever of SciPy's formats is asked for.
"""

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuflow_workers.contract.csr import index_dtype
from gpuflow_workers.contract.dtypes import supported
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Shape
from gpuflow_workers.jobs.algebra import require_room_to_assemble

from ..array.array import Array, as_array, as_value
from ..array.creation import arange, zeros
from ..trace import build
from .constructors import checked_shape, csr
from .intake import assemble
from .matrix import Matrix, as_sparse, of_sparse
from .valued import Sparse, picked

Triples = tuple[Any, Any, Any]
"""Values, rows and columns."""


def eye_array(
    m: int, n: int | None = None, *, k: int = 0, dtype: DTypeLike = float, format: Any = None
) -> Matrix:
    """Ones on diagonal `k`.

    >>> gf.sparse.eye_array(2, 3, k=1).toarray().compute()
    array([[0., 1., 0.],
           [0., 0., 1.]])
    """
    shape = checked_shape((m, m if n is None else n))
    if not -shape[0] <= k <= shape[1]:
        raise InputError(f"a matrix of shape {shape} has no diagonal {k}")
    return of_sparse(_assembled([_diagonal(as_array(1), k, shape)], shape, supported(dtype)))


def diags_array(
    diagonals: Any,
    /,
    *,
    offsets: Any = 0,
    shape: Shape | None = None,
    format: Any = None,
    dtype: Any = ...,
) -> Matrix:
    """A matrix of given diagonals, each a vector or a number to repeat.

    A vector may be traced. Zeros are dropped.

    As in SciPy, integers become floats by default, and `dtype=None` keeps them.

    >>> gf.sparse.diags_array([-1, 2], offsets=[-1, 0], shape=(2, 2)).toarray().compute()
    array([[ 2.,  0.],
           [-1.,  2.]])
    """
    if not np.ndim(offsets):
        diagonals, offsets = [diagonals], [offsets]
    if isinstance(diagonals, Array):
        diagonals = [diagonals[at] for at in range(len(diagonals))]
    vectors, offsets = list(map(as_array, diagonals)), list(map(operator.index, offsets))
    if len(vectors) != len(offsets) or any(vector.ndim > 1 for vector in vectors):
        raise InputError("gf.sparse.diags_array needs one vector or number for each offset")
    if len(set(offsets)) < len(offsets):
        raise InputError(f"the offsets {offsets} have a duplicate")
    if shape is None and not vectors:
        raise InputError("a matrix with no diagonals needs a shape")
    shape = checked_shape((vectors[0].size + abs(offsets[0]),) * 2 if shape is None else shape)
    for vector, k in zip(vectors, offsets, strict=True):
        length = min(shape[0] + k, shape[1] - k, *shape)
        if length < 0 or 1 != vector.size < length:
            raise InputError(f"diagonal {k}, of {vector.size} values, does not fit shape {shape}")
    if dtype is None and vectors:
        dtype = np.result_type(*(vector.dtype for vector in vectors))
    elif dtype is None or dtype is ...:
        dtype = np.result_type(*(v.dtype if v.dtype.kind in "fc" else float for v in vectors), 0.0)
    parts = [_diagonal(vector, k, shape) for vector, k in zip(vectors, offsets, strict=True)]
    return of_sparse(_assembled(parts, shape, supported(dtype)).dropping_zeros())


def _diagonal(values: Array, k: int, shape: Shape) -> Triples:
    length = max(0, min(shape[0] + k, shape[1] - k, *shape))
    steps = arange(length, dtype=index_dtype(max(shape)))
    values = values.reshape(()) if values.size == 1 else values[:length]
    rows, columns = (min(max(0, by), max(shape)) for by in (-k, k))
    return Array(build.broadcast(as_value(values), (length,))), steps + rows, steps + columns


def block_array(blocks: Any, *, format: Any = None, dtype: DTypeLike | None = None) -> Matrix:
    """Builds a matrix from a grid of matrices, in which None stands for zeros.

    >>> A = gf.csr([[1, 2]])
    >>> gf.sparse.block_array([[gf.sparse.eye_array(2), A.T], [A, None]])
    <gpuflow.Matrix float64[3, 3], 6 entries>
    """
    is_grid = all(isinstance(row, list | tuple | np.ndarray) for row in blocks)
    if not (is_grid and len({len(row) for row in blocks}) == 1 and len(blocks[0])):
        raise InputError("the blocks must be rows of one length, and there must be at least one")
    placed = {
        (i, j): as_sparse(csr(block))
        for i, row in enumerate(blocks)
        for j, block in enumerate(row)
        if block is not None
    }
    heights, widths = (
        _extents(placed, axis, n) for axis, n in enumerate((len(blocks), len(blocks[0])))
    )
    *tops, height = accumulate(heights, initial=0)
    *lefts, width = accumulate(widths, initial=0)
    parts = []
    for (i, j), own in placed.items():
        rows, columns = (x.astype(index_dtype(max(height, width))) for x in own.pattern.coords)
        parts.append((own.values, rows + tops[i], columns + lefts[j]))
    if dtype is None:
        dtype = np.result_type(*[own.values.dtype for own in placed.values()] or [np.dtype(float)])
    return of_sparse(_assembled(parts, (height, width), supported(dtype)))


def _extents(placed: dict[tuple[int, int], Sparse], axis: int, count: int) -> list[int]:
    found: dict[int, int] = {}
    for place, own in placed.items():
        extent = own.pattern.shape[axis]
        if (expected := found.setdefault(place[axis], extent)) != extent:
            name = ("rows", "columns")[axis]
            raise InputError(f"block {place} has {extent} {name}, and its neighbours {expected}")
    return [found.get(at, 0) for at in range(count)]


def hstack(blocks: Sequence[Any], format: Any = None, dtype: DTypeLike | None = None) -> Matrix:
    """Matrices side by side.

    >>> gf.sparse.hstack([gf.csr([[1, 2]]), gf.csr([[3]])]).shape
    (1, 3)
    """
    return block_array([list(blocks)], dtype=dtype)


def vstack(blocks: Sequence[Any], format: Any = None, dtype: DTypeLike | None = None) -> Matrix:
    """Matrices one above the other.

    >>> gf.sparse.vstack([gf.csr([[1, 2]]), gf.csr([[3, 0]])]).shape
    (2, 2)
    """
    return block_array([[block] for block in blocks], dtype=dtype)


def kron(A: Any, B: Any, format: Any = None) -> Matrix:
    """The Kronecker product.

    >>> gf.sparse.kron([[1, 2]], gf.sparse.eye_array(2, dtype=int)).toarray().compute()
    array([[1, 0, 2, 0],
           [0, 1, 0, 2]])
    """
    a, b = (as_sparse(csr(factor)) for factor in (A, B))
    shape = tuple(map(operator.mul, a.pattern.shape, b.pattern.shape))
    dtype, count = np.result_type(a.values.dtype, b.values.dtype), a.pattern.nnz * b.pattern.nnz
    if not count:
        return of_sparse(_assembled([], shape, dtype))
    backend = a.pattern.backend
    backend.retry_on_loss(lambda: backend.ask(require_room_to_assemble, count, dtype.itemsize))
    pairs = arange(count, dtype=index_dtype(count))
    outer, inner = pairs // b.pattern.nnz, pairs % b.pattern.nnz
    rows, columns = (
        picked(of_a, outer).astype(index_dtype(length)) * step + picked(of_b, inner)
        for of_a, of_b, step, length in zip(
            a.pattern.coords, b.pattern.coords, b.pattern.shape, shape, strict=True
        )
    )
    values = picked(a.values, outer) * picked(b.values, inner)
    return of_sparse(_assembled([(values, rows, columns)], shape, dtype))


def tril(A: Any, k: int = 0, format: Any = None) -> Matrix:
    """The entries on and below diagonal `k`.

    >>> gf.sparse.tril([[1, 2], [3, 4]]).data.compute()
    array([1, 3, 4])
    """
    return _triangle(operator.le, A, k)


def triu(A: Any, k: int = 0, format: Any = None) -> Matrix:
    """The entries on and above diagonal `k`.

    >>> gf.sparse.triu([[1, 2], [3, 4]], k=1).data.compute()
    array([2])
    """
    return _triangle(operator.ge, A, k)


def _triangle(compare: Any, A: Any, k: int) -> Matrix:
    own = as_sparse(csr(A))
    rows, columns = own.pattern.coords
    return of_sparse(own.filtered(compare(columns - rows, operator.index(k))))


def _assembled(parts: Sequence[Triples], shape: Shape, dtype: np.dtype) -> Sparse:
    nothing = zeros(0, dtype), zeros(0, np.int32), zeros(0, np.int32)
    typed = [(values.astype(dtype), *coords) for values, *coords in parts if len(values)] or [
        nothing
    ]
    values, rows, columns = (
        side[0] if len(side) == 1 else np.concatenate(side) for side in zip(*typed, strict=True)
    )
    result = assemble(values, rows, columns, shape, None)
    result.keeps_order = False
    return result
