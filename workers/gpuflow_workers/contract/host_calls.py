"""Calls a user's function of NumPy arrays, and holds it to the results that it declared."""

import io
import marshal
import pickle
from collections.abc import Callable, Sequence
from functools import cached_property
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np

from ..support.arrays import is_cupy
from .errors import InputError
from .ir import Var


class FunctionPickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """Pickles code with its file's name, which cloudpickle erases and a traceback needs."""
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


class PickledFunction:
    """A function that is unpickled at its call.

    A task that fails to unpickle kills a Dask worker.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__name__ = _name(function)
        try:
            FunctionPickler(file := io.BytesIO()).dump(function)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(f"{self.__name__} cannot be sent to a worker: {error}") from error
        self._pickled = file.getvalue()

    @property
    def nbytes(self) -> int:
        return len(self._pickled)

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
    values = conformed(f"gf.on_host: {_name(function)} returned", function(*args), results, np)
    return [value.copy("K") for value in values]  # the function may go on using its own


def call_on_blocks(
    function: Callable[..., Any], args: Sequence[Any], targets: Sequence[Any], xp: Any
) -> None:
    origin = f"gf.map_blocks: for a block of {len(targets[0])} rows, {_name(function)} returned"
    for target, value in zip(targets, conformed(origin, function(*args), targets, xp), strict=True):
        target[...] = value


def conformed(origin: str, given: Any, likes: Sequence[Any], xp: Any) -> list[Any]:
    """The arrays in `given`, with the shapes and dtypes of `likes`, or else an error.

    They become arrays of `xp`, unless that is None.
    """
    many = isinstance(given, tuple) or (isinstance(given, list) and len(likes) > 1)
    values = [_array(origin, value) for value in (given if many else [given])]
    fits = len(values) == len(likes) and all(
        value.shape == like.shape and np.can_cast(value.dtype, like.dtype, "same_kind")
        for value, like in zip(values, likes, strict=True)
    )
    if not fits:
        raise InputError(f"{origin} {_types(values)}, but like= declares {_types(likes)}")
    declared = [v.astype(like.dtype, copy=False) for v, like in zip(values, likes, strict=True)]
    for value, cast in zip(values, declared, strict=True):
        if cast.dtype.kind == "i" and cast is not value and (value != cast).any():
            raise InputError(f"{origin} too much for {cast.dtype}")
    if xp is None:
        return declared
    return [xp.asarray(v.get() if is_cupy(v) and xp is np else v) for v in declared]


def _array(origin: str, value: Any) -> Any:
    if np.ma.is_masked(value):
        raise InputError(f"{origin} an array with masked entries; fill them first")
    try:
        return value if is_cupy(value) else np.asarray(value)
    except ValueError as error:
        raise InputError(f"{origin} no array: {error}") from error


def _types(arrays: Sequence[Any]) -> str:
    return ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
