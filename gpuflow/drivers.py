"""Runs a function of arrays and matrices on the ranks, so that its sync points stay among them."""

import io
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.host_calls import FunctionPickler

from .array.array import Array, as_value
from .call_settings import current_settings, using_settings
from .engine.backend import Backend
from .engine.data import Held, Stored
from .engine.engine import Engine
from .sparse.matrix import Matrix
from .sparse.patterns import Pattern
from .sparse.terms import Term
from .sparse.valued import Sparse
from .trace.evaluate import evaluate, ready_backend
from .trace.values import Value, engine_of, leaf

T = TypeVar("T")


def drive(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, for an algorithm whose sizes depend on its data.

    It is one job, which a cluster runs on the first worker. Its arguments and its results may hold
    arrays and matrices anywhere, which are computed and stay where they are. After a loss it runs
    again on other workers, so it must be pure, with results whose shapes ignore the split.
    """
    backend = ready_backend([])
    if not backend.client:
        with using_settings(current_settings()):
            return backend.drive_here(partial(function, *args))
    with backend.sync_order.take():
        call, given = _packed((function, args))
        return _unpacked(*backend.drive(partial(_call, call, current_settings()), given))


def _call(
    call: bytes, settings: dict[str, Any], backend: Backend, given: Sequence[Held]
) -> tuple[bytes, list[Held]]:
    with using_settings(settings), Engine._around(backend):
        function, args = _unpacked(call, given)
        return _packed(function(*args))


def _packed(contents: Any) -> tuple[bytes, list[Held]]:
    """With the values on the workers that it refers to."""
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(contents)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"a driver's arguments and results must be picklable: {error}") from error
    return file.getvalue(), list(pickler.held)


def _unpacked(pickled: bytes, held: Sequence[Held]) -> Any:
    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(held.__getitem__)

    return Unpickler(io.BytesIO(pickled)).load()


class _Pickler(FunctionPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.held: dict[Held, int] = {}

    def persistent_id(self, obj: Any) -> int | None:
        return self.held.setdefault(obj, len(self.held)) if isinstance(obj, Held) else None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Array):
            value = _computed(as_value(obj))
            return _array, (value.data, value.shape, value.dtype, obj._weak)
        if isinstance(obj, Matrix):
            sparse = obj._sparse
            values = None if sparse.is_stored else sparse.values
            return _matrix, (sparse.pattern, values, sparse.format, sparse.keeps_order)
        if isinstance(obj, Pattern):
            engine_of([obj.value])
            return _pattern, (obj.stored, obj.data.relabel, obj.data.splits)
        return super().reducer_override(obj)


def _computed(value: Value) -> Value:
    engine_of([value])
    if not isinstance(value.data, np.ndarray):
        evaluate([value], fetch=False)
    return value


def _array(data: Any, shape: Any, dtype: np.dtype, is_weak: bool) -> Array:
    return Array(leaf(data, shape, dtype), is_weak)


def _pattern(stored: Stored, relabel: str, splits: Any) -> Pattern:
    pattern = Pattern(stored)
    pattern.data.relabel, pattern.data.splits = relabel, splits
    return pattern


def _matrix(pattern: Pattern, *facts: Any) -> Matrix:
    sparse = Sparse(pattern, *facts)
    return Matrix([Term(sparse)], pattern.shape, sparse.values.dtype)
