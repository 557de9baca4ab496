"""How an iteration ended."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Self

import numpy as np

from ..array.array import Array, as_value


class Reason(IntEnum):
    RUNNING = 0
    CONVERGED = 1
    MAXITER = 2
    STAGNATION = 3
    INDEFINITE = 4
    NAN = 5
    BREAKDOWN = 6
    SINGULAR = 7


# NumPy's scalars keep their dtype in a loop's state, which is therefore traced only once.
RUNNING, CONVERGED, MAXITER, STAGNATION, INDEFINITE, NAN, BREAKDOWN, SINGULAR = map(
    np.int32, Reason
)

_ADVICE = {
    "maxiter": "raise maxiter, or use a preconditioner",
    "stagnation": "the residual has stopped falling; loosen the tolerance, use float64 or a "
    "preconditioner, raise GMRES's restart, or check that the matrix is not singular",
    "indefinite": "the matrix or the preconditioner is not Hermitian and definite; "
    "use minres for an indefinite matrix, and otherwise gmres",
    "nan": "a value became NaN or left the range of its dtype; check the scale of the input",
    "breakdown": "the method met a zero divisor; use gmres, or another x0 or preconditioner",
    "singular": "the matrix is singular, or nearly so, and b is not in its range; remove b's part "
    "in the null space, such as its mean, or use minres or lsqr for a least-squares answer",
}
ADVICE_WITH_M = {
    "maxiter": "raise maxiter, or try another preconditioner",
    "stagnation": "the residual has stopped falling; loosen the tolerance, use float64, try "
    "another preconditioner, raise GMRES's restart, or check that the matrix is not singular",
}
"""For a solver that has a preconditioner already."""


class Info(int):
    """How a solver ended, as SciPy's integer with attributes.

    The integer is 0 if the solver converged, the number of steps taken if it did not reach the
    tolerance, and negative if the method failed. `reason` is one of these:

    - "converged".
    - "maxiter": the step limit came first.
    - "stagnation": a restart lowered the true residual by under 10%, or a cycle of GMRES lowered it
      by under 1e-9.
    - "indefinite" (-4): in CG, `p^H A p` was zero or changed sign, `r^H M r` was zero, or the
      residual grew until no digit was right. In MINRES, M is not positive definite.
    - "nan" (-5): a value became NaN, or x is beyond its dtype's range.
    - "breakdown" (-6): BiCGSTAB met a zero divisor, or diverged until no digit was right, and had
      made no progress since it last started.
    - "singular" (-7): CG's residual climbed by many digits before it met one of the signs of
      "indefinite". A is singular, or nearly so, and b is not in its range.

    For a linear system, `residual` is `|b - A x| / |b|`, recomputed from the x that is returned.
    After stagnation or a negative ending, that x is the better of the last iterate and the one from
    which the solver last started. If `cg`, `minres` or `bicgstab` did well and then went astray, it
    repeats its iterations up to the best one, where `maxiter` leaves room, and `iterations` counts
    them again.

    Inside `gf.loop`, a solver returns the integer as a traced array, which has `converged`,
    `iterations` and `residual`.

    >>> A, b = gf.gallery.poisson2d(2), np.array([-1.0, 3, 7, 11])
    >>> x, info = gf.linalg.cg(A, b, maxiter=1)
    >>> int(info), info.converged, info.reason
    (1, False, 'maxiter')
    """

    converged: bool
    reason: str
    iterations: int
    residual: float
    advice: str
    columns: tuple["Info", ...] = ()
    """With several right-hand sides, the ending of each. The whole takes the worst of them."""

    method = precond = ""
    attempts: tuple["Info", ...] = ()
    """From `gf.solve`: what it chose, and the ending of all that it tried, in order."""

    def __new__(cls, code: int, iterations: int, residual: float, steps: int | None = None) -> Self:
        """`steps` counts the work in the unit of `maxiter`, if that is not iterations."""
        reason = Reason(int(code))
        steps = iterations if steps is None else steps
        number = -reason if reason >= Reason.INDEFINITE else max(steps, 1)
        self = super().__new__(cls, 0 if reason == Reason.CONVERGED else number)
        self.converged = reason == Reason.CONVERGED
        self.reason = reason.name.lower()
        self.iterations = int(iterations)
        self.residual = float(residual)
        self.advice = _ADVICE.get(self.reason, "")
        return self

    def __getnewargs__(self) -> Any:
        return Reason[self.reason.upper()], self.iterations, self.residual, int(self)

    @property
    def summary(self) -> str:
        """One line, with advice if it did not converge."""
        line = f"{outcome(self)} after {self.iterations} iterations, residual {self.residual:.2e}"
        return line if self.converged else f"{line}: {self.advice}"

    def __repr__(self) -> str:
        return f"<Info {int(self)}: {self.summary}>"

    __str__ = int.__repr__


def info_of(code: Any, *others: Any) -> Info:
    """Makes an `Info` of scalars, or of arrays with an element for each column."""
    if not np.ndim(code):
        return Info(code, *others)
    return together([Info(*column) for column in zip(code, *others, strict=True)])


def together(columns: Sequence[Info]) -> Info:
    info = Info(
        max((Reason[column.reason.upper()] for column in columns), default=Reason.CONVERGED),
        max((column.iterations for column in columns), default=0),
        np.max([column.residual for column in columns], initial=0),
    )
    info.columns = tuple(columns)
    return info


def outcome(info: Info) -> str:
    words = "converged" if info.converged else f"not converged ({info.reason})"
    if failed := sum(not column.converged for column in info.columns):
        return f"{failed} of {len(info.columns)} columns {words}"
    return words


def ending_of(info: Any) -> tuple[Any, Any, Any]:
    """The code, the iterations and the residual that an info was made from."""
    if isinstance(info, TracedInfo):
        return info._code, info.iterations, info.residual
    if info.columns:
        codes, iterations, residuals = zip(*map(ending_of, info.columns), strict=True)
        return np.array(codes), np.array(iterations), np.array(residuals)
    return (
        np.int32(Reason[info.reason.upper()]),
        np.int64(info.iterations),
        np.float64(info.residual),
    )


class TracedInfo(Array):
    """What a solver inside `gf.loop` returns in place of `Info`: the same integer, traced.

    With several right-hand sides, it and its attributes have an element for each.
    """

    def __init__(self, code: Any, iterations: Any, residual: Any, steps: Any = None) -> None:
        self._code = code
        self.converged = code == CONVERGED
        self.iterations = iterations
        self.residual = residual
        steps = iterations if steps is None else steps
        number = np.where(code >= INDEFINITE, -code, np.maximum(steps, 1))
        super().__init__(as_value(np.where(self.converged, 0, number)))
