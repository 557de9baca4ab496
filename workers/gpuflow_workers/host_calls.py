"""Calls a user's function of NumPy arrays, and holds it to the results that it declared."""

import pickle
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np

from .errors import InputError
from .ir import Var


class PickledFunction:
    """Unpickled by the rank that calls it: a task that fails to unpickle kills its Dask worker."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__name__ = _name(function)
        try:
            self._pickled = cloudpickle.dumps(function)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(f"{self.__name__} cannot be sent to a worker: {error}") from error

    @cached_property
    def _function(self) -> Callable[..., Any]:
        return pickle.loads(self._pickled)

    def __call__(self, *args: np.ndarray) -> Any:
        return self._function(*args)


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", repr(function))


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
        name = _name(function)
        raise InputError(
            f"gf.on_host: {name} returned {_types(values)}, but like= declares {_types(results)}"
        )
    declared = [value.astype(var.dtype) for value, var in zip(values, results, strict=True)]
    for value, cast in zip(values, declared, strict=True):
        if cast.dtype.kind == "i" and not np.array_equal(value, cast):
            raise InputError(f"gf.on_host: {_name(function)} returned too much for {cast.dtype}")
    return declared


def _types(arrays: Sequence[Any]) -> str:
    return ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
