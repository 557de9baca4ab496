"""Incomplete LU factors, which span workers as overlapping Schwarz."""

from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ops.triangles import IncompleteLU, Substitute

from ...array.array import Array, as_value
from ...array.creation import arange, zeros
from ...array.sync import check, fetch
from ...engine.titles import setting_up
from ...lazy import cached_property
from ...sparse.matrix import Matrix, as_sparse, is_traced, of_sparse
from ...trace import build
from ...trace.tracing import deferred, outside_loops
from ..operators import Operator, as_operator, inexact, is_hermitian, matrix_of
from .setup_checks import require_whole
from .subdomains import Subdomains, subdomains


def ilu(A: Any, *, fill: int = 0, overlap: int = 1) -> Operator:
    """Solves with incomplete LU factors of A, for a solver's `M`. The devices make them.

    The factors have the pattern of `A ** (fill + 1)`, with the diagonal, and the same bits on every
    run. New values on the same pattern repeat only the arithmetic. If A is Hermitian, so is the
    result.

    Rows are not exchanged. A pivot that has cancelled to half of its digits, or is only rounding
    beside its row, is replaced by the row's largest magnitude. A row of zeros, or factors that
    overflow, raise `gf.InputError`.

    In a triangular solve, a GPU must wait for each row that another row needs. Where such a chain
    is 256 rows or longer, as on any large mesh in its natural order, the rows are taken in an order
    that cuts it into runs of 64. That costs some iterations, and a tridiagonal matrix is then no
    longer solved exactly.

    Each of several workers factorizes an equal run of the rows, together with the rows that are up
    to `overlap` entries away. A row in the overlap counts only for its owner (restricted Schwarz).
    If A is Hermitian it counts for all alike, so that `cg` can take the result. The runs follow A's
    numbering, so a scattered numbering makes the overlap large. After a worker is lost, each of the
    others holds all the factors until the preconditioner is built again.

    >>> A, b = gf.gallery.poisson2d(2), np.array([-1.0, 3, 7, 11])
    >>> (gf.linalg.ilu(A, fill=1) @ b).compute().round(6)
    array([1., 2., 3., 4.])
    """
    require_whole(0, fill=fill, overlap=overlap)
    return _ILU(matrix_of(A, "ILU"), int(fill), int(overlap))


class Factors(NamedTuple):
    """The ILU factors of the `Subdomains`. `factors @ b` solves with them."""

    parts: int
    stops: Any
    columns: Any
    values: Any
    ids: Any
    before: Any
    after: Any
    """The weights of a part's rows on the way in and out, unless there is only one part."""

    @property
    def arrays(self) -> list[Any]:
        return [x for x in self[1:] if x is not None]

    @property
    def H(self) -> NoReturn:
        raise InputError("a multigrid that is smoothed by ILU has no adjoint; build amg(A.H)")

    def __matmul__(self, b: Any) -> Any:
        if b.ndim == 2:
            return np.column_stack([self @ b[:, j] for j in range(b.shape[1])])
        x = b.astype(np.result_type(b.dtype, self.values.dtype))
        x = x if self.ids is None else x[self.ids]
        x = x if self.before is None else self.before * x
        args = [as_value(each) for each in (self.stops, self.columns, self.values, x)]
        x = Array(build.node(Substitute(self.parts), args, x.shape, x.dtype))
        if self.ids is None:
            return x
        return zeros(len(b), x.dtype).at[self.ids].add(x if self.after is None else self.after * x)


def factorized(A: Matrix, cut: Subdomains, is_symmetric: Any) -> Factors:
    """Builds the factors lazily.

    A row in the overlap counts only for its owner, unless symmetry is to be kept.
    """
    dtype, before, after = inexact(A.dtype), None, None
    values = np.where(cut.entries >= 0, A.data[np.maximum(cut.entries, 0)], 0) if A.nnz else 0
    args = [as_value(x) for x in (cut.stops, cut.columns, zeros(len(cut.columns), dtype) + values)]
    factors = Array(build.node(IncompleteLU(cut.parts), args, cut.columns.shape, dtype))
    if cut.parts > 1:
        copies = np.bincount(cut.ids, cut.is_row, A.shape[0])
        shares, real = cut.is_row / np.sqrt(copies[cut.ids]), np.finfo(dtype).dtype
        before = np.where(is_symmetric, shares, cut.is_row).astype(real)
        after = np.where(is_symmetric, shares, cut.is_own).astype(real)
    return Factors(cut.parts, cut.stops, cut.columns, factors, cut.ids, before, after)


class _Solving(Operator):
    def __init__(self, factors: Factors, rows: Any, adjoint: Any = None) -> None:
        """`rows` is any vector of A's length, and only gives the shape."""
        shape, dtype = rows.shape * 2, factors.values.dtype
        super().__init__(shape, factors.__matmul__, adjoint, dtype=dtype, name="ilu")
        self._made_of = _Solving, factors, rows


class _ILU(_Solving):
    def __init__(self, A: Matrix, fill: int, overlap: int) -> None:
        A = of_sparse(as_sparse(A).pruned)
        self._arguments = A, fill, overlap
        with setting_up(), deferred(), nullcontext() if is_traced(A) else outside_loops():
            cut = subdomains(A, fill, overlap)
            is_symmetric = cut.parts > 1 and is_hermitian(as_operator(A, "A"))
            factors = _checked(A, factorized(A, cut, is_symmetric))
        super().__init__(factors, zeros(A.shape[0], bool), lambda x: self._adjoint @ x)

    @cached_property
    def _adjoint(self) -> Operator:
        A, fill, overlap = self._arguments
        return _ILU(A.H, fill, overlap)


def _checked(A: Matrix, factors: Factors) -> Factors:
    """Returns the factors, or raises if A has a row of zeros or the factors overflow."""
    n, probe = A.shape[0], factors @ (zeros(A.shape[0], factors.values.dtype) + 1)
    if not n:
        return factors
    is_empty = abs(A).max(axis=1) == 0
    firsts = [np.where(flags, arange(n), n).min() for flags in (is_empty, ~np.isfinite(probe))]
    if is_traced(A):
        error = InputError("ILU has met a row of zeros, or its factors overflow")
        return factors._replace(values=check(firsts[1] == n, factors.values, error))
    empty, lost = fetch(firsts, factors.arrays)
    if empty < n:
        raise InputError(f"ILU has no pivot for row {empty} (from 0), which is all zero")
    if lost < n:
        raise InputError(f"ILU's factors overflow in row {lost} (from 0); reorder or scale A")
    return factors
