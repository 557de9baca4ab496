"""Calls a user's function of NumPy arrays, and holds it to the results that it declared."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .errors import InputError
from .ir import Var


def call_on_host(
    function: Callable[..., Any], args: Sequence[np.ndarray], results: Sequence[Var]
) -> list[np.ndarray]:
    returned = function(*args)
    many = isinstance(returned, tuple) or (isinstance(returned, list) and len(results) > 1)
    values = [np.asarray(value) for value in (returned if many else [returned])]
    fits = len(values) == len(results) and all(
        value.shape == var.shape and np.can_cast(value.dtype, var.dtype, "same_kind")
        for value, var in zip(values, results, strict=True)
    )
    if not fits:
        name = getattr(function, "__name__", repr(function))
        raise InputError(
            f"gf.on_host: {name} returned {_types(values)}, but like= declares {_types(results)}"
        )
    return [value.astype(var.dtype) for value, var in zip(values, results, strict=True)]


def _types(arrays: Sequence[Any]) -> str:
    return ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
