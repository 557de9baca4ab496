"""A graph's Laplacian."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from gpuflow_workers.contract.errors import InputError

from ..array.hosts import is_lazy
from ..linalg.arguments import delivered
from ..linalg.operators import as_operator
from ..sparse.constructors import csr
from ..sparse.matrix import Matrix, diags, plain


def laplacian(
    csgraph: Any,
    normed: bool = False,
    return_diag: bool = False,
    use_out_degree: bool = False,
    *,
    copy: bool = True,
    form: str = "array",
    dtype: DTypeLike | None = None,
    symmetrized: bool = False,
) -> Any:
    """The diagonal matrix of degrees, minus the graph without its self-loops, as in SciPy.

    It is SciPy's or NumPy's kind of matrix if the graph is, and otherwise a `gf.Matrix`. With
    `form` "lo" or "function" it is a `gf.linalg.Operator`. `normed` divides each row and column by
    the root of its degree. `return_diag` adds the degrees, or those roots. The graph never changes.

    >>> gf.csgraph.laplacian(np.array([[0, 2], [2, 0]]))
    array([[ 2, -2],
           [-2,  2]])
    """
    if form not in ("array", "function", "lo"):
        raise InputError(f'form must be "array", "function" or "lo", not {form!r}')
    A = csr(csgraph)
    if A.shape[0] != A.shape[1]:
        raise InputError(f"a graph's matrix is square, but this has shape {A.shape}")
    if A.dtype.kind == "b" or (normed and A.dtype.kind == "i"):
        A = A.astype(float if normed else int)
    A = A + A.H if symmetrized else A
    rows, columns = A.coords
    A = A.with_values(np.where(rows == columns, 0, A.data))
    degrees: Any = A.sum(axis=int(bool(use_out_degree)), dtype=A.dtype)
    diagonal = degrees
    if normed:
        diagonal, degrees = (
            (degrees != 0).astype(A.dtype),
            np.where(degrees == 0, 1, np.sqrt(degrees)),
        )
        A = A.with_values(A.data / degrees[rows] / degrees[columns])
    L = plain(diags(diagonal) - A).astype(dtype or A.dtype)
    found = _in_kind(L, csgraph) if form == "array" else as_operator(L, "the Laplacian")
    if not return_diag:
        return found
    return found, delivered("laplacian", [degrees.astype(L.dtype)], [], csgraph)[0][0]


def _in_kind(L: Matrix, like: Any) -> Any:
    if sparse.issparse(like):
        return (sparse.coo_matrix if sparse.isspmatrix(like) else sparse.coo_array)(L.to_scipy())
    is_dense = isinstance(like, np.ndarray | list) and not any(map(is_lazy, like[:1]))
    return L.to_scipy().toarray() if is_dense else L
