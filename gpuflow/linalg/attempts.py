"""Runs one of `gf.solve`'s choices, on the system as it is or as it has been scaled."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ..sparse.matrix import CacheKey, cache_key, plain
from ..trace.tracing import current_trace, deferred
from .arguments import concluded, delivered, with_info
from .bicgstab import bicgstab
from .cg import cg
from .choices import Choice, choices
from .fitting import fitted
from .gmres import Cycles
from .info import ADVICE_WITH_M, together
from .magnitudes import inverse, scaled, times
from .minres import minres
from .operators import Operator, matrix_of
from .preconditioners.jacobi import of_diagonal
from .preconditioners.multigrid.amg import Multigrid, of_traits
from .preconditioners.names import as_preconditioner
from .refinement import Refinement
from .survey import Survey, Units, survey
from .system import System
from .watcher import Watcher

METHODS = ("cg", "minres", "bicgstab", "gmres", "lsqr")
_multigrids: WeakKeyDictionary[CacheKey, Multigrid] = WeakKeyDictionary()


class Result(NamedTuple):
    x: Any
    info: Any
    distance: Any
    """How far x is from the solution, by which attempts are compared. For zeros it is 1."""


class Problem:
    """The arguments of one call, with the choices that suit them."""

    def __init__(
        self, A: Operator, b: Any, method: str, M: Any, rtol: Any, atol: Any, watcher: Watcher
    ) -> None:
        self._A, self._b, self.rtol, self._atol, self._watcher = A, b, rtol, atol, watcher
        is_square = A.shape[0] == A.shape[1]
        if method == "lsqr" or (method == "auto" and not is_square):
            if atol or not (M is None or (isinstance(M, str) and M == "auto")):
                raise InputError(f"least squares takes no {'atol' if atol else 'preconditioner'}")
            self.plan = [Choice("lsqr", None)]
            return
        if not is_square:
            raise InputError(f"A has shape {A.shape}, but {method} needs a square matrix; use lsqr")
        self._diagonal: Any = None if A._matrix is None else A._matrix.diagonal()
        self._survey: Survey = survey(A, self._diagonal, [] if current_trace() else [b])
        self.plan = choices(A, self._survey, method, M)

    def attempt(self, choice: Choice, x0: Any, limit: int | None) -> Result:
        b = self._b
        limit = max(1000, 10 * max(self._A.shape)) if limit is None else limit
        solve = self._solver(choice, min(limit, choice.patience or limit))
        if b.ndim == 1 or choice.method == "cg":
            return solve(b, x0)
        if current_trace():
            raise InputError(
                f"inside a loop only cg takes several columns, and this needs {choice}"
            )
        ends = (solve(b[:, j], None if x0 is None else x0[:, j]) for j in range(b.shape[1]))
        xs, infos, distances = zip(*ends, strict=True)
        return Result(np.column_stack(xs), together(infos), np.max(distances))

    def _solver(self, choice: Choice, limit: int) -> Callable[[Any, Any], Result]:
        """From a right-hand side and a guess to the result."""
        if choice.method == "lsqr":
            return lambda b, x0: _plain(*fitted(self._A, b, x0, limit, self.rtol, self._watcher))
        method, units = _method(choice), self._survey.units
        A = scaled(self._A, units.rows, units.columns) if units else self._A
        # A matrix lets the solver be traced only once.
        given = A if A._matrix is None else A._matrix
        solve = partial(method, given, M=self._preconditioner(choice, A, units))
        if units:
            return partial(self._refined, choice, solve, units, limit)
        watchers = {"callback": self._watcher.callback, "residuals": self._watcher.residuals}
        options = {"rtol": self.rtol, "atol": self._atol, "maxiter": limit, **watchers}
        return lambda b, x0: _plain(*solve(b, x0, **options))

    def _preconditioner(self, choice: Choice, A: Operator, units: Units | None) -> Any:
        """For A, which is the user's matrix as `units` scale it."""
        M, found = choice.M, self._survey
        rows, columns, _ = units or (None, None, None)
        if choice.precond == "jacobi" and found.has_full_diagonal:
            diagonal = self._diagonal.real if found.has_real_diagonal else self._diagonal
            diagonal = diagonal if rows is None else times(columns, rows * diagonal)
            return of_diagonal(diagonal, absolute=choice.method == "minres")
        # Multigrid takes constants for the smoothest vectors, which they are in the user's units.
        if choice.precond == "amg" and not found.is_symmetrised:
            M = _multigrid(self._A, found)
        if M is None or choice.precond == "jacobi" or rows is None:
            return M
        if isinstance(M, str):
            return as_preconditioner(M, A)
        undone = (None if side is None else inverse(side) for side in (columns, rows))
        return scaled(cast(Operator, as_preconditioner(M, self._A)), *undone)

    def _refined(
        self, choice: Choice, solve: Callable[..., Any], units: Units, limit: int, b: Any, x0: Any
    ) -> Result:
        def method(r: Any, rtol: Any, maxiter: Any, watcher: Watcher | None) -> Any:
            return solve(r, None, rtol=rtol, atol=0, maxiter=maxiter, callback=watcher)

        refinement = Refinement(self._A, b, units, self.rtol, self._atol, choice.precond == "amg")
        x, *facts = refinement.solved(method, x0, limit, self._watcher)
        (x,), (distance, *ending) = delivered(choice.method, [x], facts, like=b)
        info = concluded(ending, None if choice.M is None else ADVICE_WITH_M)
        return Result(x, info, None if current_trace() else np.max(distance, initial=0))


def _multigrid(A: Operator, found: Survey) -> Multigrid:
    """It is kept for as long as the matrix is, so it holds only a twin of that."""
    matrix = matrix_of(A, "AMG")
    if (key := cache_key(matrix)) not in _multigrids:
        traits = found.traits and found.traits._replace(is_hermitian=bool(found.is_hermitian))
        _multigrids[key] = of_traits(plain(matrix), traits)
    return _multigrids[key]


def _plain(x: Any, info: Any) -> Result:
    return Result(x, info, info.residual)


def _method(choice: Choice) -> Callable[..., tuple[Any, Any]]:
    gmres = partial(_gmres, restart=choice.restart)
    methods: dict[str, Any] = {"cg": cg, "minres": minres, "bicgstab": bicgstab, "gmres": gmres}
    return methods[choice.method]


def _gmres(A: Any, b: Any, x0: Any, maxiter: Any, restart: int, **options: Any) -> Any:
    """With `maxiter` in iterations, as the others have it."""
    with deferred():
        *ending, _ = Cycles(System(A, b, x0, **options), restart, maxiter, maxiter).solved()
    advice = None if options["M"] is None else ADVICE_WITH_M
    return with_info("gmres", *ending, like=b, advice=advice)
