"""A damped least-squares problem as LSQR sees it: `[A; damp I] x = [b; damp x0]`."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ..array.array import Array
from ..array.creation import random
from ..array.sync import sync_in
from .arguments import setting, unit_scale, vector
from .operators import as_operator, product_dtype, require_two_axes
from .system import norm

Stacked = tuple[Any, ...]
"""A vector of the stacked system: its part for A, and with damping its part for `damp I`."""


class Fit(NamedTuple):
    """An answer with its true residuals."""

    x: Any
    r: Stacked
    gradient: Any
    r1norm: Any
    r2norm: Any
    arnorm: Any
    xnorm: Any


class LeastSquares:
    """The problem in one inexact dtype. b is divided by `scale` and A by `gain`, to be near 1."""

    def __init__(self, A: Any, b: Any, damp: Any, x0: Any) -> None:
        require_two_axes(A, "A")
        b = sync_in(b)
        b = vector(b if b.shape else b[None], "b")
        self.A = as_operator(A, "A", len(b))
        rows, columns = self.A.shape
        if len(b) != rows:
            raise InputError(f"A has shape {self.A.shape}, but b has {b.shape}")
        guess = None if x0 is None else vector(x0, "x0")
        if guess is not None and len(guess) != columns:
            raise InputError(f"A has shape {self.A.shape}, but x0 has {guess.shape}")

        given = b.dtype if guess is None else np.result_type(b.dtype, guess.dtype)
        self.dtype = product_dtype(self.A, given)
        self.eps = np.finfo(self.dtype).eps
        self.real = real = self.eps.dtype
        probe = (2 * random(columns, 1, real) - 1).astype(self.dtype)
        self.scale, self.gain = unit_scale(b).astype(real), unit_scale(self.A @ probe).astype(real)
        self.damp = None
        if isinstance(damp, Array) or damp:
            damp = setting(damp, real)
            self.gain = np.maximum(self.gain, unit_scale(damp[None]))
            self.damp = damp / self.gain
        self.unit = self.scale / self.gain
        self.b = b.astype(self.dtype) / self.scale
        self.x0 = np.zeros_like(probe) if guess is None else guess.astype(self.dtype) / self.unit

    def times(self, v: Any) -> Stacked:
        upper = (self.A @ v).astype(self.dtype) * (1 / self.gain)
        return (upper,) if self.damp is None else (upper, self.damp * v)

    def adjoint_times(self, u: Stacked) -> Any:
        v = (self.A.H @ u[0]).astype(self.dtype) * (1 / self.gain)
        return v if self.damp is None else v + self.damp * u[1]

    def fit(self, x: Any) -> Fit:
        r: Stacked = (self.b - self.times(x)[0],)
        if self.damp is not None:
            r += (self.damp * (self.x0 - x),)
        gradient = self.adjoint_times(r)
        return Fit(x, r, gradient, norm(r[0]), stacked_norm(r), norm(gradient), norm(x))


def stacked_norm(u: Stacked) -> Any:
    return reduce(np.hypot, map(norm, u))
