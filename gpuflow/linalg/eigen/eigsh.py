"""A few eigenpairs of a Hermitian operator."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from scipy.sparse.linalg import ArpackNoConvergence

from gpuflow_workers.contract.errors import InputError, NotConverged

from ...array.gauges import gauge
from ...array.ports import tap
from ...array.sync import check
from ...trace.tracing import current_trace, deferred
from .. import arguments
from ..arguments import refuse, whole
from ..operators import Operator, as_square
from .pairs import Eigenproblem, Wanted
from .ritz import SCORES

WHICH = (*SCORES, "BE")
_ADVICE = {
    "maxiter": "raise maxiter or ncv, which the search for repeated values uses too; "
    "for the smallest values, try lobpcg with a preconditioner",
    "stagnation": "the operator is not Hermitian, or it or OPinv is too inexact for this tol",
    "breakdown": "rounding in A's huge entries swamps these small values; remove the rows and "
    'columns of a penalty, or use float64, sigma with OPinv, or lobpcg with M="jacobi"',
}


class NoEigenpairs(NotConverged, ArpackNoConvergence):
    """Whoever catches SciPy's error catches this. It has all k pairs, converged or not."""

    def __init__(self, message: str, x: Any = (None, None), info: Any = None) -> None:
        Exception.__init__(self, message)
        self.x, self.info, (self.eigenvalues, self.eigenvectors) = x, info, x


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
    """The k eigenvalues that `which` names, rising, and their vectors, as SciPy gives them.

    Repeated values are all found. Converged means that each recomputed `|A v - w v|` is at most
    `tol |w|`, or at the level of rounding. After `maxiter` restarts it raises `gf.NotConverged`,
    whose `x` is the best `(w, v)` and whose `info` has the products and the largest residual.

    After each restart `callback` gets the values, and the list `residuals` their running residual.

    >>> values, vectors = gf.linalg.eigsh(np.diag(np.arange(1.0, 13)), k=2)
    >>> values.round(6)
    array([11., 12.])
    """
    _refuse_unsupported(M, sigma, Minv, OPinv, mode)
    arguments.require_at_least_zero(tol=tol)
    arguments.require_watchers(callback, residuals)
    if not isinstance(which, str) or which not in WHICH:
        raise InputError(f"which must be one of {', '.join(WHICH)}, not {which!r}")

    def report(values: Any, estimate: Any) -> None:
        gauge(estimate)
        if callback:
            of_A = values if sigma is None else sigma + 1 / values
            tap(lambda values: callback(np.sort(values)), of_A)
        if residuals is not None:
            tap(residuals.append, estimate)

    rising = return_eigenvectors or which == "BE" or sigma is not None
    wanted = Wanted(whole(k, "k", least=1), which, sigma, rising)
    with deferred():
        start = None if v0 is None else arguments.vector(v0, "v0")
        operator = as_square(A, "A", None if start is None or hasattr(A, "shape") else len(start))
        inverse = None if OPinv is None else as_square(OPinv, "OPinv", operator.shape[0])
        problem = Eigenproblem(operator, inverse, wanted, float(tol), start, _seed(rng))
        end = problem.solved(ncv, maxiter, report)
        results = [end.values, *[end.vectors] * bool(return_eigenvectors)]
        ending = [end.reason, end.products, end.residual]
        del start, problem, end
    like = v0 if v0 is not None and isinstance(A, Operator) else A
    return _answer(*arguments.delivered("eigsh", results, ending, like), return_info)


def _refuse_unsupported(M: Any, sigma: Any, Minv: Any, OPinv: Any, mode: str) -> None:
    if M is not None or Minv is not None:
        name = "M" if M is not None else "Minv"
        raise refuse(f"{name} in eigsh", "lobpcg solves generalised problems, with B=")
    if mode != "normal":
        raise refuse(f"mode={mode!r}", 'only "normal" is there')
    if sigma is not None and OPinv is None:
        remedy = 'give the inverse of A - sigma I as OPinv, or use which="SA" or lobpcg'
        raise refuse("sigma without OPinv, since it factorises nothing", remedy)
    if OPinv is not None and not isinstance(sigma, Real):
        raise InputError(f"OPinv needs a real number as sigma, not {sigma!r}")


def _seed(rng: Any) -> int:
    return 0 if rng is None else int(np.random.default_rng(rng).integers(1 << 62))


def _answer(results: list[Any], ending: list[Any], return_info: bool) -> Any:
    info = arguments.concluded(ending, _ADVICE)
    if current_trace():
        results = check(info.converged, results, NoEigenpairs("eigsh has not converged"))
    elif not info.converged:
        raise NoEigenpairs(f"eigsh: {info.summary}", (*results, None)[:2], info)
    answer = (*results, *[info] * return_info)
    return answer if len(answer) > 1 else answer[0]
