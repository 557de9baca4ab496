"""A few eigenpairs of a Hermitian operator."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from gpuflow_workers.contract.errors import InputError

from .calls import answer, options_of, parts_of, require_one_of, searched
from .pairs import hermitian_pairs
from .ritz import SCORES
from .transforms import MODES, Wanted

WHICH = (*SCORES, "BE")


def eigsh(
    A: Any,
    k: int = 6,
    M: Any = None,
    sigma: float | None = None,
    which: str = "LM",
    v0: Any = None,
    ncv: int | None = None,
    maxiter: Any = None,
    tol: float = 0,
    return_eigenvectors: bool = True,
    Minv: Any = None,
    OPinv: Any = None,
    mode: str = "normal",
    rng: Any = None,
    *,
    callback: Callable[[Any], Any] | None = None,
    residuals: list[Any] | None = None,
    return_info: bool = False,
) -> Any:
    """The k values of `A v = w M v` that `which` names, rising, and their vectors, as in SciPy.

    `which` is "LA", "SA", "LM", "SM" or "BE": the largest or smallest, algebraically or in
    magnitude, or both ends. With `sigma`, it refers to `1 / (w - sigma)`, so by default the values
    are the nearest to `sigma`. After each restart `callback` gets the values, and the list
    `residuals` gets an estimate of their residual.

    The method is thick-restart Lanczos with full reorthogonalisation, and holds twice `ncv`
    vectors. If A is a matrix and `which` is "LA", "SA" or "LM", it iterates on a Chebyshev
    polynomial of A, of degree up to 127, that damps the unwanted part of the spectrum. The
    polynomial follows the estimates as they improve.

    Once k pairs have converged, the search goes on from a random vector orthogonal to them, until a
    missed eigenvector would have shown itself. So every copy of a repeated value is found, except
    with a chance of about 1e-5.

    Converged means that each recomputed `|A v - w M v|` is at most `tol |w|` or `500 eps |A|`. If
    that test fails, the search goes on from the vectors for as long as their residuals fall. With
    `tol=0` and an operator that is itself inexact, residuals of up to `sqrt(eps) |A|` are accepted.
    With M or a shift, the residuals are still those of A, for a v of length 1, and `tol` is
    relative to `|A|`.

    After `maxiter` restarts it raises `gf.NotConverged`, whose `x` is the best `(w, v)`.
    `info.iterations` counts the products, and `info.residual` is the largest true residual.
    `return_info` adds that `info` to a result.

    A shift needs the inverse of `A - sigma M`, `OPinv`, and an M with no shift needs its own
    inverse, `Minv`. One that is not given is a direct solve if the factors have up to about 30
    million entries, and otherwise the first of `gf.solve`'s choices that solves a trial system. A
    shift that is an eigenvalue, as zero is for a free body, is lowered a little.

    Huge entries, such as those of a boundary held by a penalty, raise `|A|` until the test means
    nothing for the small values. So "SA" takes a shift below the spectrum if a tenth of A's
    diagonal is 10^7 times smaller than its largest entry. With an operator or an M it cannot do
    that. It then raises `gf.NotConverged`, with the reason "breakdown", if a residual passes
    `max(tol, eps ** (1/3))` times both its value and the sizes of a tenth of A's rows. The remedy
    is to give a `sigma`.

    >>> values, vectors = gf.linalg.eigsh(np.diag(np.arange(1.0, 13)), k=2)
    >>> values.round(6)
    array([11., 12.])
    """
    require_one_of(WHICH, which=which)
    require_one_of(MODES, mode=mode)
    if not isinstance(sigma, Real | None):
        raise InputError(f"eigsh needs a real number as sigma, not {sigma!r}")
    if sigma == 0 and mode != "normal":
        raise InputError(f"mode={mode!r} needs a sigma that is not zero")
    options = options_of(ncv, maxiter, tol, rng, callback, residuals)
    rising = bool(return_eigenvectors) or which == "BE" or sigma is not None
    wanted = Wanted(
        k, which, *((None, "normal") if sigma is None else (float(sigma), mode)), rising
    )
    parts = parts_of(
        searched(hermitian_pairs, A, (M, Minv, OPinv), wanted, options, v0), return_eigenvectors
    )
    return answer("eigsh", *parts, A, v0, return_info)
