"""`np.linalg.inv` and `np.linalg.qr`, of one small matrix or of a stack of them."""

from typing import NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ops.factorizations import QR, Inverse

from ..lines import user_line
from ..trace import build
from ..trace.values import Value, apply
from .array import Array, as_value, hold

MOST_VALUES = 128 * 128
"""Of one matrix, which a single thread works through."""


class QRResult(NamedTuple):
    Q: Array
    R: Array


def inv(a: Array) -> Array:
    x = _matrices(a, "inv")
    if x.shape[-2] != x.shape[-1]:
        raise np.linalg.LinAlgError(f"{user_line()}: the matrices of {x.shape} are not square")
    inverse, is_regular = apply(
        Inverse(), [x], [(x.shape, x.dtype), (x.shape[:-2], np.dtype(bool))]
    )
    error = np.linalg.LinAlgError(
        f"Singular matrix, in np.linalg.inv at {user_line()}; mend it first, with np.where"
    )
    return Array(build.check(is_regular, inverse, error))


def qr(a: Array, mode: str = "reduced") -> QRResult | Array:
    if mode not in ("reduced", "r"):
        raise InputError(f'{user_line()}: np.linalg.qr has modes "reduced" and "r", not {mode!r}')
    x = _matrices(a, "qr")
    *stack, m, k = x.shape
    shapes = [(*stack, min(m, k), k), (*stack, m, min(m, k))][: 1 if mode == "r" else 2]
    r, *q = hold(apply(QR(), [x], [(shape, x.dtype) for shape in shapes]))
    return QRResult(q[0], r) if q else r


def _matrices(a: Array, name: str) -> Value:
    if a.ndim < 2:
        raise np.linalg.LinAlgError(f"{user_line()}: shape {a.shape} holds no matrix")
    if a.shape[-2] * a.shape[-1] > MOST_VALUES:
        raise InputError(
            f"{user_line()}: np.linalg.{name} takes matrices of up to {MOST_VALUES:,} values, not "
            f"{a.shape[-2]:,} by {a.shape[-1]:,}; call it through gf.on_host"
        )
    return as_value(a, a.dtype if a.dtype.kind in "fc" else np.float64)
