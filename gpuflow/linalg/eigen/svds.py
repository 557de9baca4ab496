"""A few singular values and vectors of any operator."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ...array.creation import random
from ...array.sync import on_host
from ...trace.tracing import deferred
from ..arguments import require_at_least_zero, unit_scale, whole
from ..info import CONVERGED, STAGNATION
from ..operators import Operator, as_operator, inexact
from ..system import norm
from .calls import answer, options_of, parts_of, require_one_of, searched
from .pairs import hermitian_pairs
from .search import ROUNDING, basis_size
from .transforms import Wanted

_RETURNS = True, False, "u", "vh"
_WIDEST_QR = 256


def svds(
    A: Any,
    k: int = 6,
    ncv: int | None = None,
    tol: float = 0,
    which: str = "LM",
    v0: Any = None,
    maxiter: Any = None,
    return_singular_vectors: bool | str = True,
    solver: str = "arpack",
    rng: Any = None,
    options: dict[str, Any] | None = None,
    *,
    random_state: Any = None,
    callback: Callable[[Any], Any] | None = None,
    residuals: list[Any] | None = None,
    return_info: bool = False,
) -> Any:
    """`(u, s, vh)` for the k largest singular values, or with "SM" the smallest, as in SciPy.

    It runs `eigsh` on the smaller of `A^H A` and `A A^H`, whatever `solver` and `options` say, and
    `callback` and `residuals` get the figures of that search. The singular values are then taken
    from `A V` itself, and are in rising order. An operator needs its `rmatvec`.

    >>> u, s, vh = gf.linalg.svds(np.eye(40, 30) * np.arange(30), k=2)
    >>> s.round(6), u.shape, vh.shape
    (array([28., 29.]), (40, 2), (2, 30))
    """
    require_one_of(("LM", "SM"), which=which)
    require_one_of(("arpack", "propack", "lobpcg"), solver=solver)
    require_at_least_zero(tol=tol)
    if return_singular_vectors not in _RETURNS:
        raise InputError(f"return_singular_vectors must be one of {_RETURNS}")
    operator = as_operator(A, "A")
    if whole(k, "k", least=1) > min(operator.shape):
        raise InputError(f"k is {k}, but a matrix of shape {operator.shape} has fewer values")
    is_wide = operator.shape[0] < operator.shape[1]
    tall = _adjoint(operator) if is_wide else operator
    seed = random_state if rng is None else rng
    settings = options_of(ncv, maxiter, float(tol) ** 2, seed, callback, residuals)
    with deferred():
        # If the basis would span the whole space, the choice is made without squares.
        n, wanted = tall.shape[1], Wanted(k, "SM")
        if which == "LM":
            wanted = Wanted(n if basis_size(n, k, ncv) == n else k, "LA", mode="squared")
            settings = settings._replace(ncv=ncv if wanted.k == k else n)
        (_, V), ending = parts_of(
            searched(hermitian_pairs, _gram(tall, which), (None,) * 3, wanted, settings, v0), True
        )
        U, s, V = _triplets(tall, V, k)
        if which == "LM":
            ending[0] = _verdict(_adjoint(tall) @ U, s, V, float(tol), ending[0])
        u, vh = (V, U.conj().T) if is_wide else (U, V.conj().T)
        results = {"u": [s, u], "vh": [s, vh]}.get(str(return_singular_vectors))
        results = results or ([s, u, vh] if return_singular_vectors else [s])
        del U, s, V, u, vh, _
    *found, info = answer("svds", results, ending, A, v0, True)
    if return_singular_vectors:
        s, *sides = found
        found = [None if return_singular_vectors == "vh" else sides[0], s]
        found.append(None if return_singular_vectors == "u" else sides[-1])
    found += [info] * return_info
    return tuple(found) if len(found) > 1 else found[0]


def _adjoint(A: Operator) -> Operator:
    """The adjoint. A matrix's adjoint stays a matrix, so that the search is traced only once."""
    return A.H if A._matrix is None else as_operator(A._matrix.H, A.name)


def _gram(A: Operator, which: str) -> Operator:
    """`A^H A`, scaled to about 1 to stay in range. For "SM" it is a matrix, if A is, for solves."""
    factor = 1 / unit_scale(A @ random(A.shape[1], 0, np.finfo(inexact(A.dtype)).dtype))
    if which == "SM" and A._matrix is not None:
        return as_operator((A._matrix * factor).H @ (A._matrix * factor), "A")
    return _Gram(A, _adjoint(A), factor)


class _Gram(Operator):
    def __init__(self, A: Operator, adjoint: Operator, factor: Any) -> None:
        def apply(x: Any) -> Any:
            return (adjoint @ ((A @ x) * factor)) * factor

        super().__init__(A.shape[1:] * 2, apply, blocks=True, dtype=inexact(A.dtype), name="A")
        self._made_of = _Gram, A, adjoint, factor


def _triplets(A: Operator, V: Any, count: int) -> tuple[Any, Any, Any]:
    """The `count` largest singular triplets of `A V`, where small values are not squared away."""
    W, k = (A @ V).astype(V.dtype), V.shape[1]
    Q, R = np.linalg.qr(W) if k <= _WIDEST_QR else (None, W)
    like = R[:, :count], np.zeros(count, V.real.dtype), R[:k, :count]
    left, s, right = on_host(partial(_rising_svd, count), R, like=like)
    return left if Q is None else Q @ left, s, V @ right


def _verdict(images: Any, s: Any, V: Any, tol: float, reason: Any) -> Any:
    """Checks the triplets' own residuals, since rounding in the squares may hide an error."""
    eps, unit = float(np.finfo(s.dtype).eps), unit_scale(s)
    allowed = (max(tol, eps**0.5) * s + ROUNDING * eps * s[-1]) / unit
    is_wrong = (norm((images - V * s) / unit) > allowed).any()
    return np.where((reason == CONVERGED) & is_wrong, STAGNATION, reason)


def _rising_svd(count: int, R: np.ndarray) -> tuple[np.ndarray, ...]:
    if not np.isfinite(R).all():
        return R[:, :count], R[0, :count].real, R[: R.shape[1], :count]
    u, s, vh = np.linalg.svd(R, full_matrices=False)
    best = slice(count - 1, None, -1)
    return u[:, best], s[best], vh[best].conj().T
