"""What `eigsh`, `eigs` and `svds` share: checking arguments, and returning results or errors."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from scipy.sparse.linalg import ArpackNoConvergence

from gpuflow_workers.contract.errors import InputError, NotConverged

from ...array.sync import check, sync_in
from ...trace.tracing import current_trace, deferred
from .. import arguments
from ..operators import Operator, as_square
from .search import Options, Pairs
from .transforms import Transform, Wanted, transform

_ADVICE = {
    "maxiter": "raise maxiter or ncv, or give a sigma near the wanted values",
    "stagnation": "the operator or its inverse is too inexact for this tol, or is not Hermitian",
    "breakdown": "rounding in A's huge entries swamps these small values; give a sigma near them",
    "nan": "a value became NaN or left the range of its dtype, or M is not positive definite",
}


class NoEigenpairs(NotConverged, ArpackNoConvergence):
    """A `NotConverged` that is also SciPy's error. It has all k pairs, converged or not."""

    def __init__(self, message: str, x: Any = (None, None), info: Any = None) -> None:
        Exception.__init__(self, message)
        self.x, self.info, (self.eigenvalues, self.eigenvectors) = x, info, x


def require_one_of(choices: Collection[str], **named: Any) -> None:
    for name, given in named.items():
        if not isinstance(given, str) or given not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {given!r}")


def options_of(
    ncv: Any, maxiter: Any, tol: Any, rng: Any, callback: Any, residuals: Any
) -> Options:
    arguments.require_at_least_zero(tol=tol)
    arguments.require_watchers(callback, residuals)
    seed = 0 if rng is None else int(np.random.default_rng(rng).integers(1 << 30))
    return Options(ncv, maxiter, float(tol), sync_in(np.int64(seed)), callback, residuals)


def searched(
    search: Callable[..., Pairs],
    A: Any,
    others: tuple[Any, Any, Any],
    wanted: Wanted,
    options: Options,
    v0: Any,
    is_hermitian: bool = True,
) -> Pairs:
    """Builds a search, which stays lazy except for any inverse. `others` are M, Minv and OPinv."""
    with deferred():
        start = None if v0 is None else arguments.vector(v0, "v0")
        A = as_square(A, "A", None if start is None or hasattr(A, "shape") else len(start))
        n, k = A.shape[0], arguments.whole(wanted.k, "k", least=1)
        if k > n:
            raise InputError(f"k is {k}, but a matrix of {n} rows has only {n} eigenvalues")
        if start is not None and len(start) != n:
            raise InputError(f"v0 has {len(start)} rows, but A has {n}")
        own: Transform = transform(A, *others, wanted._replace(k=k), is_hermitian)
        return search(own, options, v0=start)


def answer(
    name: str, results: list[Any], ending: list[Any], A: Any, v0: Any, return_info: bool
) -> Any:
    """Returns the results, or raises if they have not converged.

    They are of A's kind of array, or of v0's if A is an `Operator`.
    """
    like = v0 if v0 is not None and isinstance(A, Operator) else A
    results, ending = arguments.delivered(name, results, ending, like)
    info = arguments.concluded(ending, _ADVICE)
    if current_trace():
        results = check(info.converged, results, NoEigenpairs(f"{name} has not converged"))
    elif not info.converged:
        raise NoEigenpairs(f"{name}: {info.summary}", (*results, None)[:2], info)
    found = (*results, *[info] * return_info)
    return found if len(found) > 1 else found[0]


def parts_of(pairs: Pairs, with_vectors: Any) -> tuple[list[Any], list[Any]]:
    """Takes the results and the ending out of `pairs`, so that the caller can drop the rest."""
    results = [pairs.values, *[pairs.vectors] * bool(with_vectors)]
    return results, [pairs.reason, pairs.products, pairs.residual]
