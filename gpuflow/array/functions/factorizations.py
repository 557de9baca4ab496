"""Dense algebra of a small matrix or a stack of them, and the QR factorization of a tall one."""

from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ops.factorizations import QR, Cholesky, Determinant, Solve

from ...lines import user_line
from ...trace import build
from ...trace.tracing import deferred
from ...trace.values import Value, apply
from ..array import Array, as_array, as_value, hold
from ..dispatch import implements

MOST_VALUES = 512 * 512
"""The most values in one matrix, since a single block of threads factorizes it."""
_IN_A_BLOCK = 4096
"""The number of values that fit a block's shared memory."""
_BOOL = np.dtype(bool)


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


@implements(np.linalg.solve)
def solve(a: Any, b: Any, name: str = "solve") -> Array:
    a, b = as_array(a), as_array(b)
    dtype = np.result_type(*(x.dtype if x.dtype.kind in "fc" else float for x in (a, b)))
    x, sides = _square(a.astype(dtype), name), (b[:, None] if b.ndim == 1 else b).astype(dtype)
    if sides.shape[-2:-1] != x.shape[-1:]:
        raise InputError(f"{user_line()}: np.linalg.solve of {a.shape} cannot take {b.shape}")
    if a.ndim == 2 and sides.size > max(a.size, _IN_A_BLOCK):
        # One block would have to solve for every right-hand side, so multiply by the inverse
        # instead. A step of refinement corrects its rounding.
        guess = (inverse := solve(Array(x), np.eye(len(a), dtype=dtype), name)) @ sides
        return guess + inverse @ (sides - Array(x) @ guess)
    stack = build.common_shape(x.shape[:-2], sides.shape[:-2])
    shape, given = stack + sides.shape[-2:], as_value(sides)
    args = (
        build.broadcast(x, stack + x.shape[-2:]),
        build.broadcast(given, shape) if b.ndim > 2 else given,
    )
    result, is_regular = apply(Solve(), args, [(shape, dtype), (stack, _BOOL)])
    error = np.linalg.LinAlgError(
        f"Singular matrix, in np.linalg.{name} at {user_line()}; mend it first, with np.where"
    )
    solution = Array(build.check(is_regular, result, error))
    return solution[..., 0] if b.ndim == 1 else solution


@implements(np.linalg.inv)
def inv(a: Array) -> Array:
    x = _square(a, "inv")
    return solve(Array(x), np.eye(x.shape[-1], dtype=x.dtype), "inv")


@implements(np.linalg.det)
def det(a: Array) -> Array:
    x = _square(a, "det")
    return Array(build.node(Determinant(), [x], x.shape[:-2], x.dtype))


@implements(np.linalg.slogdet)
def slogdet(a: Array) -> SlogdetResult:
    x = _square(a, "slogdet")
    types = [(x.shape[:-2], dtype) for dtype in (x.dtype, np.finfo(x.dtype).dtype)]
    return SlogdetResult(*hold(apply(Determinant(), [x], types)))


@implements(np.linalg.cholesky)
def cholesky(a: Array, *, upper: bool = False) -> Array:
    x = _square(a, "cholesky")
    if upper:
        return cholesky(a.mT.conj()).mT.conj()
    factor, is_definite = apply(Cholesky(), [x], [(x.shape, x.dtype), (x.shape[:-2], _BOOL)])
    error = np.linalg.LinAlgError(
        f"Matrix is not positive definite, in np.linalg.cholesky at {user_line()}"
    )
    return Array(build.check(is_definite, factor, error))


@implements(np.linalg.qr)
def qr(a: Array, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "r"):
        raise InputError(f'{user_line()}: np.linalg.qr has modes "reduced" and "r", not {mode!r}')
    if (
        a.ndim == 2
        and (k := a.shape[1])
        and len(a) >= k + (rows := max(3 * k, _IN_A_BLOCK // (k + 1)))
    ):
        with deferred():
            return _tall_qr(a, rows, mode)
    x = _matrices(a, "qr")
    *stack, m, k = x.shape
    shapes = [(*stack, min(m, k), k), (*stack, m, min(m, k))][: 1 if mode == "r" else 2]
    r, *q = hold(apply(QR(), [x], [(shape, x.dtype) for shape in shapes]))
    return QRResult(q[0], r) if q else r


def _tall_qr(a: Array, rows: int, mode: str) -> Any:
    """TSQR (Demmel and others, 2012): replaces each block of `rows` rows by its R, and recurses.

    The first rows stay on top until the end, which gives the result LAPACK's signs.
    """
    k = a.shape[1]
    count, top = (len(a) - k) // rows, k + (len(a) - k) % rows
    blocks = qr(a[top:].reshape(count, rows, k), mode)
    triangles = (blocks if mode == "r" else blocks.R).reshape(count * k, k)
    rest = qr(np.concatenate([a[:top], triangles]), mode)  # type: ignore[arg-type]
    if mode == "r":
        return rest
    below = (blocks.Q @ rest.Q[top:].reshape(count, k, k)).reshape(count * rows, k)
    return QRResult(np.concatenate([rest.Q[:top], below]), rest.R)  # type: ignore[arg-type]


def _square(a: Array, name: str) -> Value:
    x = _matrices(a, name)
    if x.shape[-2] != x.shape[-1]:
        raise np.linalg.LinAlgError(f"{user_line()}: the matrices of {x.shape} are not square")
    return x


def _matrices(a: Array, name: str) -> Value:
    if a.ndim < 2:
        raise np.linalg.LinAlgError(f"{user_line()}: shape {a.shape} holds no matrix")
    if a.shape[-2] * a.shape[-1] > MOST_VALUES:
        tall = ", or one of up to 256 columns" * (name == "qr")
        raise InputError(
            f"{user_line()}: np.linalg.{name} takes matrices of up to {MOST_VALUES:,} values{tall},"
            f" not {a.shape[-2]:,} by {a.shape[-1]:,}; call it through gf.on_host"
        )
    return as_value(a, a.dtype if a.dtype.kind in "fc" else np.float64)
