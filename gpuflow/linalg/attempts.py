"""Runs one of `gf.solve`'s choices, on the system as it is or as it has been scaled."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ..array.loops import loop
from ..sparse.derived import derived
from ..sparse.matrix import Matrix, plain
from ..trace.tracing import current_trace
from .arguments import concluded, delivered
from .bicgstab import bicgstab
from .cg import cg
from .choices import Choice, choices
from .direct import Factorization, direct
from .fitting import fitted
from .gmres import by_iterations
from .info import ADVICE_WITH_M, together
from .krylov import Given
from .magnitudes import inverse, scaled, times
from .minres import minres
from .operators import Operator, as_operator, matrix_of
from .preconditioners.ilu import ilu
from .preconditioners.jacobi import of_diagonal
from .preconditioners.multigrid.amg import of_traits
from .preconditioners.names import as_preconditioner
from .preconditioners.schur import schur
from .preconditioners.setup_checks import constant_matrix
from .refinement import Refinement
from .survey import Survey, Units, survey
from .trace_cache import traced_for_any_size
from .watcher import Watcher

METHODS = ("cg", "minres", "bicgstab", "gmres", "direct", "lsqr")


class Result(NamedTuple):
    x: Any
    info: Any
    distance: Any
    """How far x is from the solution, by which attempts are compared. For zeros it is 1."""


class Problem:
    """The arguments of one call, with the choices that suit them."""

    def __init__(
        self,
        A: Operator,
        b: Any,
        method: str,
        M: Any,
        rtol: Any,
        atol: Any,
        watcher: Watcher,
        is_plain: bool,
    ) -> None:
        self._A, self._b, self.rtol, self._atol, self._watcher = A, b, rtol, atol, watcher
        self.refusals: list[str] = []
        """Why each choice that could not be set up was passed over."""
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
        self.plan = choices(A, self._survey, method, M, is_plain)
        if self.plan[0].only_if_quick and not self.factorization().is_quick():
            del self.plan[0]

    def attempt(self, choice: Choice, x0: Any, limit: int | None) -> Result:
        b = self._b
        limit = max(1000, 10 * max(self._A.shape)) if limit is None else limit
        solve = self._solver(choice, min(limit, choice.patience or limit))
        if b.ndim == 1 or choice.method in ("cg", "direct"):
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
        solve, units = self.method(choice), self._survey.units
        if units:
            return partial(self._refined, choice, solve, units, limit)
        watchers = {"callback": self._watcher.callback, "residuals": self._watcher.residuals}
        options = {"rtol": self.rtol, "atol": self._atol, "maxiter": limit, **watchers}
        return lambda b, x0: _plain(*solve(b, x0, **options))

    def method(self, choice: Choice) -> Callable[..., tuple[Any, Any]]:
        """Of the scaled system. It takes b, x0 and a solver's keywords."""
        A = self._scaled()
        # A matrix lets the solver be traced only once.
        given, M = A if A._matrix is None else A._matrix, self._preconditioner(choice, A)
        if choice.method in ("gmres", "direct"):
            restart = choice.restart(A.shape[0])
            solver = (
                direct if choice.method == "direct" else partial(by_iterations, restart=restart)
            )
            return lambda b, x0, **options: solver(Given(given, b, x0, M, **options))
        methods: dict[str, Any] = {"cg": cg, "minres": minres, "bicgstab": bicgstab}
        solve = partial(methods[choice.method], given, M=M)
        if not (dirichlet := self._survey.dirichlet):
            return solve
        diagonal = self._scaled_diagonal()
        return lambda b, x0, **options: solve(b, dirichlet.guess(diagonal, b, x0), **options)

    def inverse(self, choice: Choice, rtol: float, limit: int) -> Callable[[Any], Any]:
        """As well as it can, with no test of the result. It can be traced."""
        rows, columns, _ = self._survey.units or (None, None, None)
        if choice.method == "direct":
            exact = self.factorization().inverse()
            return lambda b: times(columns, exact @ times(rows, b))
        solve = partial(self.method(choice), rtol=rtol, atol=0, maxiter=limit, callback=None)
        return lambda b: times(columns, loop(lambda r: solve(r, None)[0], times(rows, b), steps=1))

    def _scaled(self) -> Operator:
        units = self._survey.units
        return scaled(self._A, units.rows, units.columns) if units else self._A

    def _scaled_diagonal(self) -> Any:
        found = self._survey
        diagonal = self._diagonal.real if found.has_real_diagonal else self._diagonal
        rows, columns, _ = found.units or (None, None, None)
        return diagonal if rows is None else times(columns, rows * diagonal)

    def _kept(self, name: str, A: Operator, make: Callable[[Matrix], Any]) -> Any:
        """It lasts as long as the user's matrix, so it is made from a twin of that."""
        matrix = constant_matrix(self._A, name)
        return derived(matrix, name, lambda: make(plain(matrix_of(A, name))))

    def factorization(self) -> Factorization:
        found = self._survey
        is_symmetric = bool(found.is_hermitian and found.has_one_sign and not found.dirichlet)
        make = partial(Factorization, is_symmetric=is_symmetric)
        return self._kept("a direct solve", self._scaled(), make)

    def _preconditioner(self, choice: Choice, A: Operator) -> Any:
        """For A, which is the user's matrix as it has been scaled."""
        M, found = choice.M, self._survey
        rows, columns, _ = found.units or (None, None, None)
        if choice.method == "direct":
            return self.factorization().inverse(is_wary=choice.only_if_quick)
        if choice.precond == "ilu" and found.is_hermitian is not None:
            return self._kept("ILU", A, partial(ilu, fill=int(choice.is_optional)))
        if choice.precond == "jacobi" and found.has_full_diagonal:
            return of_diagonal(self._scaled_diagonal(), absolute=choice.method == "minres")
        # Multigrid takes constants for the smoothest vectors, which they are in the user's units.
        if choice.precond == "amg" and not found.is_symmetrised:
            traits = found.traits and found.traits._replace(is_hermitian=bool(found.is_hermitian))
            of = as_operator(found.dirichlet.decoupled, "A") if found.dirichlet else self._A
            M = self._kept("AMG", of, lambda twin: of_traits(twin, traits))
        elif choice.precond == "schur" and not found.is_symmetrised:
            M = self._kept("the Schur preconditioner", self._A, schur)
        if M is None or choice.precond == "jacobi" or rows is None:
            return M
        if isinstance(M, str):
            return as_preconditioner(M, A)
        undone = (None if side is None else _inverse(side) for side in (columns, rows))
        return scaled(cast(Operator, as_preconditioner(M, self._A)), *undone)

    def _refined(
        self, choice: Choice, solve: Callable[..., Any], units: Units, limit: int, b: Any, x0: Any
    ) -> Result:
        def method(r: Any, rtol: Any, maxiter: Any, watcher: Watcher | None) -> Any:
            return solve(r, None, rtol=rtol, atol=0, maxiter=maxiter, callback=watcher)

        is_quick = choice.precond in ("amg", "schur", "ilu") or choice.method == "direct"
        refinement = Refinement(self._A, b, units, self.rtol, self._atol, is_quick)
        x, *facts = refinement.solved(method, x0, limit, self._watcher)
        (x,), (distance, *ending) = delivered(choice.method, [x], facts, like=b)
        info = concluded(ending, None if choice.M is None else ADVICE_WITH_M)
        return Result(x, info, None if current_trace() else np.max(distance, initial=0))


@traced_for_any_size
def _inverse(factors: Any) -> Any:
    """`inverse`, which every solve would otherwise trace again."""
    return inverse(factors)


def _plain(x: Any, info: Any) -> Result:
    return Result(x, info, info.residual)
