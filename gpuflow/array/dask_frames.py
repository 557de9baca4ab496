"""Dask's series and frames as arrays of numbers."""

from typing import Any
from weakref import WeakKeyDictionary, finalize

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.dataframe.dask_expr import new_collection

from gpuflow_workers.contract.errors import InputError

from ..engine.engine import current_backend
from .hosts import is_shuffle

_shuffled: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
"""By engine, the computed form of each shuffle, for as long as the user holds its frame."""


def aligned(columns: list[Any]) -> list[Any]:
    """Series of one frame, from one computation: its rows may come in another order each time."""
    if len(columns) < 2 or any(
        c.ndim > 1 or c.npartitions != columns[0].npartitions for c in columns
    ):
        return list(map(_with_shuffles_done, columns))
    frame = dd.map_partitions(_side_by_side, *columns, align_dataframes=False, clear_divisions=True)
    # `dask.persist` loses the partitions that its own optimising adds.
    (frame,) = current_backend().persist(frame.optimize())
    return [frame[name] for name in frame.columns]


def _with_shuffles_done(frame: Any) -> Any:
    """Its last shuffles are computed once, so that columns that are read apart stay paired."""
    backend, expression = current_backend(), frame.expr
    done = _shuffled.setdefault(backend, {})
    for shuffle in _last_shuffles(frame.expr):
        if (name := shuffle._name) not in done:
            (held,) = backend.persist(new_collection(shuffle).optimize())
            done[name] = held.expr
            finalize(shuffle, done.pop, name)
        expression = expression.substitute(shuffle, done[name])
    return new_collection(expression)


def _last_shuffles(expression: Any) -> list[Any]:
    """The sorts, merges and groupings below which Dask would select columns before it shuffles."""
    if not (own := _shuffle_names(expression)):
        return []
    parts = expression.dependencies()
    if own - set().union(*map(_shuffle_names, parts)):
        return [expression]
    return [shuffle for part in parts for shuffle in _last_shuffles(part)]


def _shuffle_names(expression: Any) -> set[str]:
    return set(filter(is_shuffle, (each._name for each in expression.lower_completely().walk())))


def _side_by_side(*columns: Any) -> pd.DataFrame:
    if len(lengths := {len(column) for column in columns}) > 1:
        raise InputError(f"the series have partitions of {lengths} rows; take them from one frame")
    return pd.DataFrame({str(k): column.array for k, column in enumerate(columns)})


def as_array(frame: Any) -> da.Array:
    """By Dask's own way, pandas's nullable and Arrow types would become objects."""
    types = frame.dtypes if frame.ndim == 2 else [frame.dtype]
    kinds = [getattr(type_, "numpy_dtype", type_) for type_ in types]
    for kind in kinds:
        if not isinstance(kind, np.dtype) or kind.kind not in "biufc":
            raise InputError(f"a column has dtype {kind}; convert it to numbers with astype")
    dtype = np.result_type(*kinds)
    return frame.map_partitions(_numbers, dtype, meta=np.empty((0,) * frame.ndim, dtype))


def _numbers(cells: Any, dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "biu" and np.asarray(cells.isna()).any():
        raise InputError("a column of integers or booleans has missing values; drop or fill them")
    return np.asarray(cells.astype(dtype))
