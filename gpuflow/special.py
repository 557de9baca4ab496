"""Common functions of `scipy.special` that are not ufuncs. Its ufuncs take a `gf.Array` as is."""

from typing import Any

import numpy as np

from .array.array import Array, as_array
from .array.functions.elementwise import inexact

__all__ = ["log_softmax", "logsumexp", "softmax"]


def logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(a)))`, which does not overflow.

    >>> float(gf.special.logsumexp([1000.0, -np.inf]))
    1000.0
    """
    x, shift = _shifted(a, axis)
    sums = np.log(np.exp(x).sum(axis, keepdims=True)) + shift
    return sums if keepdims else sums.squeeze(axis)


def softmax(x: Any, axis: Any = None) -> Array:
    """`exp(x)`, scaled to sum to 1.

    >>> gf.special.softmax([1000.0, 1000.0]).compute()
    array([0.5, 0.5])
    """
    powers: Any = np.exp(_shifted(x, axis)[0])
    return powers / powers.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Array:
    """The logarithm of `softmax`.

    >>> gf.special.log_softmax([0.0, -1000.0]).compute()
    array([    0., -1000.])
    """
    shifted, _ = _shifted(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _shifted(given: Any, axis: Any) -> tuple[Any, Any]:
    """Subtracts the largest value, unless that is infinite. Also returns what was subtracted."""
    x = inexact(as_array(given))
    largest = x.real.max(axis, keepdims=True)
    shift = np.where(np.isfinite(largest), largest, 0)
    return x - shift, shift


def __dir__() -> list[str]:
    return __all__
