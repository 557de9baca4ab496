"""Reads an edge list from a pandas or Dask frame, a partition at a time."""

import uuid
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from dask import delayed
from dask.delayed import Delayed

from gpuflow_workers.contract.errors import InputError

from . import columns
from .columns import Chosen, ColumnChoice
from .edge_arrow import part_of
from .edge_parquet import BYTES_PER_ROW
from .files import naming
from .parts import ROLES, TEXT, Part
from .tasks import Scheduler, attempt, compute, persist

_NAME = "the frame"


class FrameParts(NamedTuple):
    parts: list[Delayed]
    dtype: Any
    """Of the ids, as the frame has them."""


def is_frame(given: Any) -> bool:
    return hasattr(given, "columns") or isinstance(given, pd.Series)


def chosen_columns(frame: Any, chosen: Chosen) -> tuple[Any, list[str]]:
    """A frame of the sources, the targets and any weights; and the names of the other columns.

    A named index counts as a last column. A pandas frame is copied, since a loss has it read again.
    """
    if getattr(frame, "ndim", None) == 1:  # as a groupby gives, with the ends in its index
        frame = frame.to_frame()
    if not hasattr(frame, "iloc"):
        raise InputError(f"a frame of edges is pandas's or Dask's, not {type(frame).__module__}'s")
    labels, index = list(frame.columns), getattr(frame, "_meta", frame).index
    levels = [name for name in index.names if name is not None and name not in labels]
    labels = [*levels, *labels] if len(labels) < 2 else [*labels, *levels]
    names = list(map(str, labels))
    own = {role: labels.index(column) for role, column in chosen.items() if column in labels}
    with naming(_NAME):
        if len(set(labels)) < max(2, len(labels)):
            raise ValueError(f"has the columns {names}; an edge needs two, and each its own name")
        is_clear = columns.names_both_ends(names, chosen) or chosen.keys() >= set(ROLES)
        if levels and len(labels) > 2 and not is_clear:
            raise ValueError(f"its index {levels[0]!r} may be an end; give source= and target=")
        choice = ColumnChoice(tuple(names), columns.by_name(names, chosen | own), header=True)
    if levels and isinstance(frame, pd.DataFrame):
        frame = frame.reset_index(levels)
    elif levels:  # Dask's own `reset_index` takes no levels
        frame = frame.map_partitions(pd.DataFrame.reset_index, levels, clear_divisions=True)
    frame = frame[[labels[k] for k in choice.positions.values()]]
    return frame.copy() if isinstance(frame, pd.DataFrame) else frame, choice.unused()


def read(frame: Any, block_size: int, scheduler: Scheduler) -> FrameParts:
    """Reads a frame that `chosen_columns` gave."""
    if is_whole := isinstance(frame, pd.DataFrame):
        rows = max(1, block_size // BYTES_PER_ROW)
        cuts = (frame.iloc[start : start + rows] for start in range(0, len(frame), rows))
        blocks = [delayed(cut, name=f"edges-{uuid.uuid4().hex}", traverse=False) for cut in cuts]
    else:
        blocks = frame.to_backend("pandas").to_delayed()
    held = persist([attempt(_part, block) for block in blocks], scheduler)
    dtypes, parts = set(), []
    for k, found in enumerate(compute([*map(delayed(_summary), held)], scheduler)):
        with naming(_NAME if is_whole else f"partition {k} of {_NAME}"):
            if isinstance(found, ValueError):
                raise found.after(k * rows) if is_whole and hasattr(found, "after") else found
        if found is not None:
            dtypes.add(found)
            parts.append(held[k][0])
    with naming(_NAME):
        if not parts:
            raise ValueError("holds no edges")
        return FrameParts(parts, _common(dtypes))


def _part(block: pd.DataFrame) -> tuple[Part, Any] | None:
    """With the dtype of its ids. They are sorted, since Dask may deal a lost block's rows anew."""
    if not len(block):
        return None
    cells = [block.iloc[:, k] for k in range(block.shape[1])]
    dtypes = {_dtype_of(column) for column in cells[:2]}
    arrays = list(map(_in_arrow, (*ROLES, "weight"), cells))
    part = part_of(arrays, is_unsigned=any(map(is_uint64, dtypes)))
    places, ids = part.ids.factorize(sort=True)
    return replace(part, ids=ids, ends=places.astype(part.ends.dtype)[part.ends]), _common(dtypes)


def _in_arrow(role: str, column: pd.Series) -> pa.ChunkedArray:
    try:
        return pa.table([pa.array(column)], [role])[0]
    except (pa.ArrowException, OverflowError):
        raise ValueError(
            f"the {role} column mixes types, or has an unusual one; convert it with astype"
        ) from None


def _dtype_of(column: pd.Series) -> Any:
    """All text is of the dtype that Dask gives it."""
    values = column.cat.categories if column.dtype == "category" else column
    if isinstance(values.dtype, pd.ArrowDtype) and pa.types.is_dictionary(
        kind := values.dtype.pyarrow_dtype
    ):
        values = pd.Series(dtype=pd.ArrowDtype(kind.value_type))
    if pd.api.types.is_integer_dtype(values.dtype):
        return values.dtype
    is_integer = values.dtype == object and pd.api.types.infer_dtype(values) == "integer"
    return pd.api.types.pandas_dtype(np.int64 if is_integer else TEXT)


def is_uint64(dtype: Any) -> bool:
    return bool(getattr(dtype, "numpy_dtype", dtype) == np.uint64)


def _common(dtypes: set[Any]) -> Any:
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if all(map(pd.api.types.is_integer_dtype, dtypes)):
        common = np.result_type(*(getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes))
        if common.kind != "f":
            return common
    names = " and ".join(sorted(map(str, dtypes)))
    raise ValueError(f"the ids have the dtypes {names}; give them one with astype")


def _summary(found: Any) -> Any:
    return found[1] if isinstance(found, tuple) else found
