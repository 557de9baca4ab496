"""What a Krylov method iterates on, so that the wanted values of `A x = w M x` are its extremes."""

import cmath
from numbers import Complex
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ...sparse.derived import derived
from ...sparse.matrix import Matrix
from ...trace.tracing import outside_loops
from ..operators import Operator, as_square, inexact
from .inverses import Singular, inverse_of, is_constant, shifted_inverse

MODES = "normal", "buckling", "cayley"
_PENALTY, _MANY_ROWS = 1e7, 0.1
"""A has a penalty if its largest diagonal entry is this many times those of this share of rows."""


class Wanted(NamedTuple):
    k: int
    which: str
    sigma: Any = None
    """The shift. If there is one, `which` refers to the transformed values."""
    mode: str = "normal"
    """A mode of ARPACK's, the "real" or "imaginary" part of "normal", or "squared" for svds."""
    rising: bool = True
    """Whether the values come in rising order. Otherwise the best comes last."""

    @np.errstate(all="ignore")
    def transformed(self, w: np.ndarray) -> np.ndarray:
        if (sigma := self.sigma) is None:
            return w
        return {"buckling": w, "cayley": w + sigma}.get(self.mode, 1) / (w - sigma)

    def restored(self, theta: Any) -> Any:
        if (sigma := self.sigma) is None:
            return theta
        if self.mode in ("buckling", "cayley"):
            return sigma * (theta + (self.mode == "cayley")) / (theta - 1)
        return sigma + 1 / theta


class Transform(NamedTuple):
    A: Operator
    M: Operator | None
    inverse: Operator | None
    """The inverse of `A - shift M`, or of M if there is no shift."""
    wanted: Wanted
    shift: Any

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(inexact(F.dtype) for F in (self.A, self.M) if F))

    def mass(self, x: Any) -> Any:
        return self.M @ x if self.M else x

    def __matmul__(self, x: Any) -> Any:
        mode = self.wanted.mode
        if self.shift is None or mode == "buckling":
            y = self.A @ x
        else:
            y = self.A @ x + self.shift * self.mass(x) if mode == "cayley" else self.mass(x)
        y = self.inverse @ y if self.inverse else y
        return y.real if mode == "real" else y.imag if mode == "imaginary" else y


def transform(
    A: Operator, M: Any, Minv: Any, OPinv: Any, wanted: Wanted, is_hermitian: bool
) -> Transform:
    """Chooses the transform, and sets up any inverse that it needs and was not given."""
    n, sigma = A.shape[0], wanted.sigma
    if sigma is not None and not (isinstance(sigma, Complex) and cmath.isfinite(sigma)):
        raise InputError(f"sigma must be a number, not {sigma!r}")
    if Minv is not None and (M is None or sigma is not None):
        raise InputError("Minv is only for a problem with M and without sigma")
    if OPinv is not None and sigma is None:
        raise InputError("OPinv needs a number as sigma")
    named = {"M": M, "Minv": Minv, "OPinv": OPinv}
    M, Minv, OPinv = (F if F is None else as_square(F, name, n) for name, F in named.items())
    own = Transform(A, M, Minv or OPinv, wanted, sigma)
    if OPinv:
        return own

    if sigma is None and (below := _small_values(own, is_hermitian)) is not None:
        try:
            return _shifted(own, wanted._replace(which="LM", sigma=below), is_hermitian)
        except Singular:
            pass  # products alone may yet find them
    if sigma is None and (Minv or not M):
        return own
    if not all(is_constant(F) for F in ([M] if sigma is None else [A, M]) if F):
        argument = "Minv" if sigma is None else "OPinv"
        raise InputError(f"the matrices depend on a loop's state, so give {argument}")
    if sigma is None:
        return own._replace(inverse=inverse_of(M, "M", "Minv", own.dtype))
    return _shifted(own, wanted, is_hermitian)


def _shifted(own: Transform, wanted: Wanted, is_hermitian: bool) -> Transform:
    inverse, shift = shifted_inverse(own.A, own.M, wanted.sigma, own.dtype, is_hermitian)
    return own._replace(inverse=inverse, wanted=wanted, shift=shift)


def _small_values(own: Transform, is_hermitian: bool) -> float | None:
    """A shift to which the wanted values are the nearest, if products alone would struggle."""
    which, A = own.wanted.which, own.A._matrix
    is_lowest = is_hermitian and which == "SA" and A is not None and not own.M
    if not (which == "SM" or is_lowest) or not all(is_constant(F) for F in (own.A, own.M) if F):
        return None
    if which == "SM":
        return 0.0
    assert A is not None
    return derived(A, "floor", lambda: _floor_under_a_penalty(A))


def _floor_under_a_penalty(A: Matrix) -> float | None:
    """Gershgorin's lower bound, which a penalty does not lower, or None if A has no penalty."""
    with outside_loops():
        diagonal = A.diagonal().real.astype(float)
        is_dwarfed = (diagonal != 0) & (_PENALTY * abs(diagonal) < diagonal.max())
        if not is_dwarfed.mean() > _MANY_ROWS:
            return None
        rows, columns = A.coords
        others = A.with_values(np.where(rows == columns, 0, abs(A.data)).astype(float))
        return float((diagonal - others.sum(axis=1)).min())
