"""A few eigenpairs of any square operator."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ..operators import as_square
from .calls import answer, options_of, parts_of, require_one_of, searched
from .krylov_schur import SCORES, general_pairs
from .transforms import Wanted

WHICH = tuple(end + part for part in SCORES for end in "LS")
_PARTS = {"r": "real", "i": "imaginary"}


def eigs(
    A: Any,
    k: int = 6,
    M: Any = None,
    sigma: complex | None = None,
    which: str = "LM",
    v0: Any = None,
    ncv: int | None = None,
    maxiter: Any = None,
    tol: float = 0,
    return_eigenvectors: bool = True,
    Minv: Any = None,
    OPinv: Any = None,
    OPpart: str | None = None,
    rng: Any = None,
    *,
    callback: Callable[[Any], Any] | None = None,
    residuals: list[Any] | None = None,
    return_info: bool = False,
) -> Any:
    """As `eigsh`, for any square A. The values are complex, with the best first.

    `which` is "LM", "SM", "LR", "SR", "LI" or "SI": the largest or smallest in magnitude, real part
    or imaginary part. The method is Krylov-Schur, in real arithmetic for a real matrix. As in
    SciPy, a copy of a repeated value may be missed.

    For a real matrix and a complex `sigma`, the values are ranked by the real part of the inverse,
    as they are in SciPy. Make the matrix complex to get the nearest ones.

    >>> A = np.diag(np.arange(1.0, 31)) + np.eye(30, k=1)
    >>> gf.linalg.eigs(A, 2, sigma=9.9, return_eigenvectors=False).real.round(6)
    array([10.,  9.])
    """
    require_one_of(WHICH, which=which)
    rows = None if v0 is None or hasattr(A, "shape") else len(v0)
    operator, mode = as_square(A, "A", rows), "normal"
    is_real = not any(map(np.iscomplexobj, (np.empty(0, operator.dtype), v0)))
    is_real &= np.dtype(getattr(M, "dtype", float)).kind != "c"
    if OPpart is not None:
        require_one_of(_PARTS, OPpart=str(OPpart).lower())
        if sigma is None or not is_real or (OPpart.lower() == "i" and not np.imag(sigma)):
            raise InputError('OPpart is for a real matrix and a sigma, which for "i" is not real')
    if isinstance(sigma, complex | np.complexfloating) and is_real:
        mode, sigma = _PARTS[(OPpart or "r").lower()], complex(sigma) if sigma.imag else sigma.real
    options = options_of(ncv, maxiter, tol, rng, callback, residuals)
    wanted = Wanted(k, which, sigma.item() if isinstance(sigma, np.generic) else sigma, mode)
    parts = parts_of(
        searched(general_pairs, operator, (M, Minv, OPinv), wanted, options, v0, False),
        return_eigenvectors,
    )
    return answer("eigs", *parts, A, v0, return_info)
