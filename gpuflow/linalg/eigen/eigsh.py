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

    With `sigma`, `which` is about `1 / (w - sigma)`, so by default they are the nearest to it.
    The solves that M or `sigma` needs are `gf.solve`'s, unless `Minv` or `OPinv` is given.

    Repeated values are all found. Converged means that each recomputed `|A v - w M v|` is at most
    `tol |w|`, or at the level of rounding. After `maxiter` restarts it raises `gf.NotConverged`,
    whose `x` is the best `(w, v)` and whose `info` has the products and the largest residual.

    After each restart `callback` gets the values, and the list `residuals` their running residual.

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
