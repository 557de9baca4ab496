"""How an iteration ended."""

from enum import IntEnum
from typing import Any, Self

import numpy as np

from ..graph.array import Array, as_value


class Reason(IntEnum):
    RUNNING = 0
    CONVERGED = 1
    MAXITER = 2
    STAGNATION = 3
    INDEFINITE = 4
    NAN = 5


_ADVICE = {
    Reason.CONVERGED: "",
    Reason.MAXITER: "raise maxiter, or use a preconditioner",
    Reason.STAGNATION: "rounding allows no smaller residual; loosen the tolerance, or use float64",
    Reason.INDEFINITE: "the matrix or the preconditioner is not positive definite",
    Reason.NAN: "a value became NaN or left the range of its dtype; check the scale of the input",
}


class Info(int):
    """SciPy's integer: 0 if converged, the iterations if the tolerance was not reached, and
    negative after a breakdown.

    `reason` is "converged", "maxiter", "stagnation", "indefinite" or "nan". For a linear system,
    `residual` is `|b - A x| / |b|`, recomputed from the `x` returned.
    """

    converged: bool
    reason: str
    iterations: int
    residual: float

    def __new__(cls, code: int, iterations: int, residual: float) -> Self:
        reason = Reason(code)
        broke_down = reason >= Reason.INDEFINITE
        number = 0 if reason == Reason.CONVERGED else -reason if broke_down else max(iterations, 1)
        self = super().__new__(cls, number)
        self.converged = reason == Reason.CONVERGED
        self.reason = reason.name.lower()
        self.iterations = int(iterations)
        self.residual = float(residual)
        return self

    def __getnewargs__(self) -> Any:
        return Reason[self.reason.upper()], self.iterations, self.residual

    @property
    def summary(self) -> str:
        """One line, with advice if it did not converge."""
        ending = "converged" if self.converged else f"not converged ({self.reason})"
        line = f"{ending} after {self.iterations} iterations, residual {self.residual:.2e}"
        return line if self.converged else f"{line}: {_ADVICE[Reason[self.reason.upper()]]}"

    def __repr__(self) -> str:
        return f"<Info {int(self)}: {self.summary}>"

    __str__ = int.__repr__


class TracedInfo(Array):
    """What a solver inside `gf.loop` returns in place of `Info`: the same integer, traced."""

    def __init__(self, code: Array, iterations: Array, residual: Array) -> None:
        self.converged = code == int(Reason.CONVERGED)
        self.iterations = iterations
        self.residual = residual
        failure = np.where(code >= int(Reason.INDEFINITE), -code, np.maximum(iterations, 1))
        super().__init__(as_value(np.where(self.converged, 0, failure)))
