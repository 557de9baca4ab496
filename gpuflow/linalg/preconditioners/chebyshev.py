"""Chebyshev's semi-iteration (Golub and Varga, 1961), as a preconditioner."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ...array.sync import persist, sync_in
from ...sparse.matrix import Matrix, is_traced
from ...split import Like
from ...trace.tracing import outside_loops
from ..operators import Operator, inexact, matrix_of
from .jacobi import nonzero_diagonal, scaled_rows
from .setup_checks import constant_matrix, require_whole
from .spectrum import Bounds, estimate_in_graph


@dataclass(frozen=True)
class Chebyshev:
    """Steps of Jacobi's method, combined to damp the error most on an interval of D^-1 A."""

    A: Matrix
    weights: Any
    """The inverse diagonal, divided by the interval's centre."""
    bounds: Bounds
    steps: int

    def __matmul__(self, b: Any) -> Any:
        """Runs the steps from a guess of zero, which saves a product."""
        previous, x = None, scaled_rows(self.weights, b)
        lower, upper = self.bounds
        radius, omega = (upper - lower) / (upper + lower), 2.0
        for _ in range(self.steps - 1):
            omega = 1 / (1 - omega * radius**2 / 4)
            new = omega * (x + scaled_rows(self.weights, b - self.A @ x))
            previous, x = x, new if previous is None else new + (1 - omega) * previous
        return x

    @property
    def H(self) -> "Chebyshev":
        return replace(self, A=self.A.H, weights=self.weights.conj())


def chebyshev(A: Any, degree: int = 4, *, bounds: Bounds | None = None) -> Operator:
    """`p(D^-1 A) D^-1`, for a solver's `M`, where D is A's diagonal and p(t) is near 1 / t.

    Applying it takes `degree` products and no reduction. `bounds` is the interval `(lower, upper)`
    on which the polynomial p fits. By default it is estimated now, by 30 Lanczos steps: `upper` is
    1.1 times the largest Ritz value, and `lower` is the smallest Ritz value or
    `upper / (2 (degree + 1)^2)`, whichever is greater.

    For a definite A, an even degree is definite whatever the bounds, and an odd one is definite if
    no eigenvalue of `D^-1 A` reaches `lower + upper`. A zero on the diagonal raises
    `gf.InputError`.

    >>> A, b = gf.gallery.poisson2d(2), np.array([-1.0, 3, 7, 11])
    >>> x, info = gf.linalg.cg(A, b, rtol=1e-10, M=gf.linalg.chebyshev(A, 2))
    >>> x.round(6)
    array([1., 2., 3., 4.])
    """
    require_whole(0, degree=degree)
    A = matrix_of(A, "Chebyshev")
    dtype, diagonal = inexact(A.dtype), nonzero_diagonal(A, "Chebyshev")
    diagonal = diagonal.astype(inexact(diagonal.dtype))
    bounds = _estimated(A, diagonal, degree) if bounds is None else _checked(bounds)
    weights = 2 / sum(bounds) / diagonal
    if not is_traced(A):
        with outside_loops():
            persist(weights := sync_in(weights, split=Like(A)))
    polynomial = Chebyshev(A, weights, bounds, int(degree) + 1)
    return Operator(
        A.shape,
        lambda r: polynomial @ r,
        lambda r: polynomial.H @ r,
        blocks=True,
        dtype=dtype,
        name="chebyshev",
    )


def _estimated(A: Matrix, diagonal: Any, degree: int) -> Bounds:
    A = constant_matrix(A, "Chebyshev without bounds")
    if not len(diagonal):
        return 1.0, 1.0
    with outside_loops():
        lower, upper = estimate_in_graph(A, diagonal)
    # A polynomial that reached for the smallest eigenvalues would nearly vanish at some large ones.
    return max(lower, upper / (2 * (int(degree) + 1) ** 2)), upper


def _checked(bounds: Any) -> Bounds:
    try:
        lower, upper = map(float, bounds)
        if 0 < lower <= upper < np.inf:
            return lower, upper
    except (TypeError, ValueError):
        pass
    raise InputError(f"bounds must be two numbers with 0 < lower <= upper, not {bounds!r}")
