"""Sums of products over named axes: `np.einsum`, and the products that are cases of it."""

import operator
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuflow_workers.contract.errors import InputError

from ...lines import user_line
from ...trace import build
from .. import indexing
from ..array import Array, as_array, as_value
from ..dispatch import FUNCTIONS, implements
from .selections import diagonal

Names = list[Any]
"""A name for each axis. Axes with one name are matched, and summed if the result lacks the name."""
Named = tuple[Array, Names]


def _product(first: Named, second: Named, kept: Names) -> Array:
    extents: dict[Any, int] = {}
    for array, names in (first, second):
        for name, extent in zip(names, array.shape, strict=True):
            if extent != 1 and extents.get(name, 1) not in (1, extent):
                shapes = f"{first[0].shape} and {second[0].shape}"
                raise InputError(f"{user_line()}: shapes {shapes} do not fit this product")
            extents[name] = extents.get(name, 1) if extent == 1 else extent
    labels = [*kept, *(name for name in extents if name not in kept)]
    shape, operands = tuple(map(extents.__getitem__, labels)), []
    for array, names in (first, second):
        pairs = zip(names, array.shape, strict=True)
        axes = tuple(labels.index(name) if n == extents[name] else None for name, n in pairs)
        operands.append((as_value(array), axes))
    if len(labels) > len(kept):
        return Array(build.contract(operands, shape[: len(kept)], shape[len(kept) :]))
    return Array(build.view(*operands[0], shape)) * Array(build.view(*operands[1], shape))


def _reduced(array: Array, names: Names, needed: Iterable[Any]) -> Named:
    """Takes the diagonal of axes that share a name, and sums over the names that are not needed."""
    while twice := [name for name in names if names.count(name) > 1]:
        axes = [axis for axis, name in enumerate(names) if name == twice[0]][:2]
        array = diagonal(array, 0, *axes)
        names = [*(name for axis, name in enumerate(names) if axis not in axes), twice[0]]
    if summed := tuple(axis for axis, name in enumerate(names) if name not in needed):
        array = array.sum(summed, array.dtype)
    return array, [name for name in names if name in needed]


def _names(letters: str, ndim: int) -> Names:
    """Names an operand's axes by its subscripts. Those of an ellipsis are numbered from its end."""
    before, dots, after = letters.partition("...")
    return [*before, *range(len(before + after) - ndim, 0 if dots else -ndim), *after]


@implements(np.einsum)
def einsum(
    subscripts: Any, *operands: Any, optimize: Any = None, dtype: DTypeLike | None = None
) -> Array:
    """Contracts the operands in pairs, in a greedy order, whatever `optimize` says."""
    if not isinstance(subscripts, str):
        raise TypeError(f"{user_line()}: np.einsum of a gf.Array takes its subscripts as a string")
    given = list(map(as_value, operands))
    dtype = np.result_type(*(x.dtype for x in given)) if dtype is None else dtype
    try:
        empty = (np.broadcast_to(False, x.shape) for x in given)
        _, *path = np.einsum_path(subscripts, *empty, optimize=("greedy", sys.maxsize))[0]
    except ValueError as error:
        raise InputError(f"{user_line()}: {error}") from None
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    pairs = zip(given, inputs.split(","), strict=True)
    terms = [(Array(x).astype(dtype), _names(own, len(x.shape))) for x, own in pairs]
    every = [name for _, names in terms for name in names]
    stack = len({name for name in every if type(name) is int})
    if not arrow:
        output = "..." + "".join(sorted(n for n in every if type(n) is str and every.count(n) == 1))
    wanted = _names(output, len(output.replace("...", "")) + stack)
    for step in path:
        first, *others = [terms.pop(at) for at in sorted(step, reverse=True)][::-1]
        while others:
            second = others.pop(0)
            later = [*wanted, *(name for _, names in terms + others for name in names)]
            first, second = _reduced(*first, later + second[1]), _reduced(*second, later + first[1])
            own = dict.fromkeys(first[1] + second[1])
            kept = [
                name for name in dict.fromkeys([*wanted, *own]) if name in later and name in own
            ]
            first = _product(first, second, kept), kept
        terms.append(first)
    result, names = _reduced(*terms[0], wanted)
    return result.transpose([names.index(name) for name in wanted])


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    a, b = Array(as_value(a)), Array(as_value(b))
    of_a, of_b = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    of_a, of_b = a._axes(of_a), b._axes(of_b)
    if [a.shape[axis] for axis in of_a] != [b.shape[axis] for axis in of_b]:
        raise InputError(f"{user_line()}: shapes {a.shape} and {b.shape} do not fit this product")
    shared = dict(zip(of_b, of_a, strict=True))
    first, second = list(range(a.ndim)), [shared.get(n, a.ndim + n) for n in range(b.ndim)]
    return _product((a, first), (b, second), [n for n in first + second if n not in of_a])


@implements(np.dot)
def dot(a: Any, b: Any) -> Array:
    """Unlike the operators, `np.dot` does not treat a Python scalar as weak."""
    return tensordot(a, b, (-1, -min(np.ndim(b), 2)) if np.ndim(a) and np.ndim(b) else 0)


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Array:
    a, b = as_array(a), as_array(b)
    if a.size != b.size:
        raise InputError(f"np.vdot needs equal sizes, not shapes {a.shape} and {b.shape}")
    axes, b = tuple(range(a.ndim)), b if a.shape == b.shape else b.reshape(a.shape)
    return Array(build.contract([(as_value(a.conj()), axes), (as_value(b), axes)], (), a.shape))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(a: Any, b: Any, axis: int = -1) -> Array:
    a, b = as_array(a), as_array(b)
    if a.shape[axis] != b.shape[axis]:
        raise InputError(f"{user_line()}: shapes {a.shape} and {b.shape} do not fit np.vecdot")

    def names(x: Array) -> Names:
        own: Names = list(range(1 - x.ndim, 0))
        own.insert(axis % x.ndim, "summed")
        return own

    return _product((a.conj(), names(a)), (b, names(b)), list(range(1 - max(a.ndim, b.ndim), 0)))


@implements(np.kron)
def kron(a: Any, b: Any) -> Array:
    ndim = max(np.ndim(a), np.ndim(b))
    a, b = (Array(as_value(x))[(None,) * (ndim - np.ndim(x))] for x in (a, b))
    spread = a[(indexing.ALL, None) * ndim] * b[(None, indexing.ALL) * ndim]
    return spread.reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)])


@implements(np.cross, np.linalg.cross)
def cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = as_array(a), as_array(b)
    a, b = (np.moveaxis(x, axis, -1) for x in (a, b))
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise InputError(f"{user_line()}: np.cross is of vectors of 3, not {a.shape} and {b.shape}")
    a1, a2, b1, b2 = (np.roll(x, k, -1) for x in (a, b) for k in (-1, 1))
    return np.moveaxis(a1 * b2 - a2 * b1, -1, axis)


@implements(np.linalg.matrix_power)
def matrix_power(a: Array, n: int) -> Any:
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise np.linalg.LinAlgError(f"{user_line()}: shape {a.shape} holds no square matrix")
    if operator.index(n) < 0:
        return matrix_power(np.linalg.inv(a), -n)  # type: ignore[arg-type]
    if n < 2:
        return a if n else np.zeros_like(a) + np.eye(a.shape[-1], dtype=a.dtype)
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


FUNCTIONS.update(
    {
        np.inner: lambda a, b: tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0),
        np.outer: lambda a, b: tensordot(np.ravel(a), np.ravel(b), 0),
        np.linalg.outer: lambda x1, x2: tensordot(x1, x2, 0),
        np.linalg.matmul: operator.matmul,
    }
)
