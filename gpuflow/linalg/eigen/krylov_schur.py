"""The Krylov-Schur method (Stewart, 2001), for a matrix that need not be Hermitian."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from ...array.loops import loop
from ...array.sync import on_host
from .. import arnoldi
from ..info import MAXITER, NAN, STAGNATION
from ..system import dot, norm
from ..trace_cache import traced_once
from .search import Eigenproblem, Options, Pairs
from .transforms import Transform

SCORES = {"M": np.abs, "R": np.real, "I": np.imag}
"""What ranks the values, by the second letter of `which`."""


class _Rules(NamedTuple):
    rows: int
    k: int
    which: str
    tol: float
    is_inverse: bool


class _Ritz(NamedTuple):
    """The wanted pairs so far."""

    values: Any
    shares: Any
    """Each vector's coefficients in the basis."""
    estimate: Any
    radius: Any
    is_found: Any


@traced_once
def general_pairs(transform: Transform, options: Options, *, v0: Any) -> Pairs:
    problem = Eigenproblem(transform, options, v0)
    n, k, columns = problem.n, problem.k, problem.columns
    rules = _Rules(n, k, problem.wanted.which, options.tol, problem.is_inverse)
    complex_ = np.result_type(problem.dtype, np.complex64)
    zero = np.finfo(complex_).dtype.type(0)
    nothing = _Ritz(np.zeros(k, complex_), np.zeros((columns, k), complex_), zero, zero, np.False_)

    def step(basis: arnoldi.Basis) -> arnoldi.Basis:
        basis = arnoldi.cleaned(basis) if rules.is_inverse else basis
        return arnoldi.extended(basis, problem.apply)[0]

    def cycle(state: tuple[arnoldi.Basis, _Ritz, Any, Any]) -> tuple[Any, ...]:
        old, _, products, restarts = state
        j, V, H, u, size, exhausted = loop(
            step, old, steps=columns - old.j, until=lambda basis: basis.exhausted
        )
        restart, like = partial(_restart, rules), (H, H, j, *nothing)
        mix, H, kept, *found = on_host(restart, H, j, np.where(exhausted, 0, size), like=like)
        ritz, products = _Ritz(*found), products + j - old.j
        problem.report(ritz.values, ritz.estimate)
        u = np.where(exhausted, problem.draw(products + restarts), u)
        basis = arnoldi.cleaned(arnoldi.Basis(kept, V[:, :j] @ mix, H, u, size, np.False_))
        return basis, ritz, products, restarts + (j == columns)

    start = problem.apply(problem.start) if rules.is_inverse and columns < n else problem.start
    first = arnoldi.started(np.zeros_like(start, shape=(n, columns)), start)
    basis, ritz, products, restarts = loop(
        cycle,
        (first, nothing, np.int64(0), np.int64(0)),
        steps=problem.maxiter * columns,
        until=lambda state: state[1].is_found | (state[3] >= problem.maxiter),
    )
    X = basis.V[:, : basis.j] @ ritz.shares
    X = X / norm(X)
    AX, MX = transform.A @ X / problem.scale, transform.mass(X) / problem.mass
    values = dot(MX, AX) / dot(MX, MX).real * (problem.scale / problem.mass)
    residuals = problem.residuals(values, X, AX * problem.scale, MX * problem.mass)
    reason = problem.verdict(values, residuals, ritz.radius * problem.gain, STAGNATION)
    reason = np.where(ritz.is_found | (reason == NAN), reason, MAXITER)
    return Pairs(values, X, residuals.max(), products + k, restarts, reason)


def _restart(rules: _Rules, H: np.ndarray, j: Any, size: Any) -> tuple[Any, ...]:
    """Restarts on the host.

    Returns the matrix that mixes the old basis into the new, the new H, its number of columns, and
    the fields of a `_Ritz`.
    """
    (mix, following), columns, k = np.zeros((2, *H.shape), H.dtype), len(H), rules.k
    values, shares = np.full(k, np.nan, complex), np.zeros((columns, k), complex)
    if not (np.isfinite(H[:j, :j]).all() and np.isfinite(size)):
        return mix + np.nan, following, j, values, shares, np.nan, np.nan, True
    if j < columns:  # the basis spans an invariant subspace, perhaps not the wanted one
        following[:j, :j] = H[:j, :j]
        return np.eye(columns), following, j, values, shares, 0.0, 0.0, False

    eps, size = np.finfo(H.dtype).eps, size * (j < rules.rows)
    T, Z = scipy.linalg.schur(H.astype(np.result_type(H, float)))
    diagonal = (T if T.dtype.kind == "c" else scipy.linalg.rsf2csf(T, Z)[0]).diagonal()
    wanted = _best_first(diagonal, rules.which, T.dtype)[: max(k, min(k + (j - k) // 2, j - 2))]
    # A conjugate pair is kept whole.
    reorder = scipy.linalg.get_lapack_funcs("trsen", (T,))
    T, Z, *_, kept, _, _, _ = reorder(np.isin(np.arange(j), wanted), T, Z, job="N")
    mix[:, :kept], following[:kept, :kept] = Z[:, :kept], T[:kept, :kept]
    following[kept : kept + 1, :kept] = couplings = size * Z[-1, :kept]

    values, vectors = np.linalg.eig(T[:kept, :kept])
    best, radius = _best_first(values, rules.which, T.dtype)[:k], abs(diagonal).max()
    values, shares[:kept] = values[best], vectors[:, best]
    estimates = abs(couplings @ vectors[:, best])
    rounding = eps * (abs(values) if rules.is_inverse else radius)
    is_found = (estimates <= np.maximum(rules.tol * abs(values) / 4, rounding)).all()
    return mix, following, kept, values, shares, estimates.max(), np.linalg.norm(H, 2), is_found


def _best_first(values: np.ndarray, which: str, dtype: np.dtype) -> np.ndarray:
    """Orders values by `which`. As in ARPACK, a real matrix's imaginary parts lose their signs."""
    scores = SCORES[which[1]](values)  # type: ignore[operator]
    scores = abs(scores) if which[1] == "I" and dtype.kind != "c" else scores
    return np.argsort(-scores if which[0] == "L" else scores, kind="stable")
