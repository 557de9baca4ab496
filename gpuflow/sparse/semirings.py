"""`gf.product`: a sparse product with other ufuncs in the places of adding and multiplying."""

from typing import Any

import numpy as np

from gpuflow_workers.contract.dtypes import supported
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ops.products import ARITHMETIC, Semiring
from gpuflow_workers.contract.ops.ufuncs import PREDICATES, UFUNCS

from ..array.array import Array, as_array
from ..lines import user_line
from .constructors import csr
from .matrix import as_sparse

_OF_TRUTHS = {
    "logical_and": ("minimum", "fmin", "multiply", "bitwise_and", "logical_and"),
    "logical_or": ("maximum", "fmax", "bitwise_or", "logical_or"),
    "logical_xor": ("bitwise_xor", "logical_xor"),
}
_AS_LOGICAL = {name: logical for logical, names in _OF_TRUTHS.items() for name in names}
_ADDS = sorted(["add", "logaddexp", *_AS_LOGICAL])
"""The allowed `add`s, for which neither the order nor the grouping of terms matters."""


def product(A: Any, x: Any, *, add: Any = np.add, multiply: Any = np.multiply) -> Array:
    """For each row, `add.reduce` of `multiply(A[i, j], x[j])` over the row's stored entries.

    `x` is a vector or an (n, k) array. An empty row gives the identity of `add`, which for
    `np.minimum` and `np.maximum` is the dtype's largest or smallest value, and for `np.fmin` and
    `np.fmax` of floats is NaN.

    >>> lengths = gf.csr([[0, 4.0, 1], [0, 0, 0], [0, 2, 0]])
    >>> gf.product(lengths, [9.0, 0, 2], add=np.minimum, multiply=np.add).compute()
    array([ 3., inf,  2.])
    """
    A, x = csr(A), as_array(x)
    if not (isinstance(add, np.ufunc) and add.__name__ in _ADDS):
        raise InputError(f"{user_line()}: add must be one of np.{', np.'.join(_ADDS)}, not {add!r}")
    if not (isinstance(multiply, np.ufunc) and (multiply.nin, multiply.nout) == (2, 1)):
        raise InputError(f"{user_line()}: multiply must be a ufunc of two arrays, not {multiply!r}")
    if (add.__name__, multiply.__name__) == ARITHMETIC:
        return A @ x
    if x.ndim not in (1, 2) or x.shape[0] != A.shape[1]:
        raise InputError(f"a matrix of shape {A.shape} cannot multiply shape {x.shape}")
    semiring, working, result = _resolved(add, multiply, np.result_type(A.dtype, x.dtype))
    return as_sparse(A).times(x.astype(working), semiring).astype(result)


def _resolved(add: np.ufunc, multiply: np.ufunc, dtype: np.dtype) -> tuple[Semiring, Any, Any]:
    """The semiring, the one dtype that kernels work in, and the result's dtype."""
    fold, name = add.__name__, multiply.__name__
    refusal = TypeError(
        f"{user_line()}: no product of {dtype} adds by {fold} and multiplies by {name}"
    )
    try:
        working = supported(multiply.resolve_dtypes((dtype, dtype, None))[-1])
    except (TypeError, InputError):
        raise refusal from None
    result = np.dtype(bool) if fold.startswith("logical") else working
    if name in PREDICATES and fold == "add":  # a sum of truths is a count
        working, result = np.result_type(dtype, np.int64), np.dtype(np.int64)
    elif name in PREDICATES:
        working, fold = dtype, _AS_LOGICAL.get(fold, "")
    is_real = working.kind != "c" or (fold in ARITHMETIC and name not in PREDICATES)
    if not (is_real and (fold, working.kind) in UFUNCS and (name, working.kind) in UFUNCS):
        raise refusal
    return Semiring(fold, name), working, result
