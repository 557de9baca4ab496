"""From a graph's ids to its rows, and from arrays over its rows to a Dask frame."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from dask import delayed
from dask.delayed import Delayed

from gpuflow_workers.contract.errors import InputError

from .edge_frames import is_uint64
from .numbering import SortedIds
from .parts import TEXT
from .tasks import Scheduler, attempt, compute, persist


def rows_of(blocks: list[Any], ids: SortedIds, dtype: Any, scheduler: Scheduler) -> list[da.Array]:
    """The rows of blocks of ids, which may be delayed. Raises for the first id that is absent."""
    asked = persist(
        [attempt(_as_ids, dtype, delayed(b, traverse=False)) for b in blocks], scheduler
    )
    _lengths(asked, scheduler)
    pairs = zip(asked, ids.find(asked), strict=True)
    found = persist([attempt(_all_found, *pair) for pair in pairs], scheduler)
    lengths = _lengths(found, scheduler)
    return [da.from_delayed(rows, (n,), np.int64) for rows, n in zip(found, lengths, strict=True)]


def _lengths(attempts: list[Delayed], scheduler: Scheduler) -> list[int]:
    lengths = compute([delayed(_length)(each) for each in attempts], scheduler)
    for error in (each for each in lengths if isinstance(each, ValueError)):
        raise InputError(str(error))
    return lengths


def _length(result: Any) -> Any:
    return result if isinstance(result, ValueError) else len(result)


def _as_ids(dtype: Any, given: Any) -> pd.Index:
    """The ids, converted to the type in which the workers keep them."""
    ids = (
        pd.Index(given, dtype=object, tupleize_cols=False)
        if type(given) is list
        else pd.Index(given)
    )
    ids = ids.astype(object) if ids.dtype == "category" else ids
    are_integers = pd.api.types.is_integer_dtype(dtype)
    kind, words = ((int, np.integer), "integers") if are_integers else (str, "strings")
    if ids.hasnans or ids.inferred_type != words[:-1]:
        for other in (node for node in ids if not isinstance(node, kind) or type(node) is bool):
            raise _absent(other, f", whose ids are {words}")
    if not are_integers:
        return ids.astype(TEXT)
    widest = np.iinfo(np.uint64 if is_uint64(dtype) else np.int64)
    for end in (ids.min(), ids.max()) if len(ids) else ():
        if not widest.min <= int(end) <= widest.max:
            raise _absent(end)
    return ids.astype(widest.dtype)


def _all_found(asked: pd.Index, rows: np.ndarray) -> np.ndarray:
    for node in asked[rows < 0][:1]:
        raise _absent(node)
    return rows.astype(np.int64)


def _absent(node: Any, hint: str = "") -> ValueError:
    node = node.item() if isinstance(node, np.generic) else node
    return ValueError(f"{node!r:.80} is not a node of the graph{hint}")


def frame_of(ids: SortedIds, dtype: Any, arrays: Mapping[str, Any]) -> Any:
    """It has a partition for each range of the ids, and the rows' numbers as its index."""
    import dask.dataframe as dd

    ranges, counts = zip(*(pair for pair in zip(*ids[:2], strict=True) if pair[1]), strict=True)
    firsts, names = list(accumulate(counts, initial=0)), list(arrays)
    columns = [_pieces(x, counts) for x in arrays.values()]
    blocks = zip(firsts, ranges, *columns, strict=False)
    meta = _block(
        dtype, names, 0, pd.Index([]), *(getattr(x, "_meta", x)[:0] for x in arrays.values())
    )
    partitions = [delayed(_block)(dtype, names, *block) for block in blocks]
    return dd.from_delayed(partitions, meta, [*firsts[:-1], firsts[-1] - 1], verify_meta=False)


def _pieces(column: Any, counts: tuple[int, ...]) -> Any:
    if isinstance(column, da.Array):  # optimising would let go of the futures that hold its chunks
        return column.rechunk((counts,)).to_delayed(optimize_graph=False)
    cuts = pairwise(accumulate(counts, initial=0))
    return [delayed(column[start:stop], traverse=False) for start, stop in cuts]


def _block(dtype: Any, names: list[str], first: int, ids: pd.Index, *columns: Any) -> pd.DataFrame:
    rows = pd.RangeIndex(first, first + len(ids))
    cells = {
        "id": pd.Series(ids.astype(dtype), rows, dtype),
        **dict(zip(names, columns, strict=True)),
    }
    return pd.DataFrame(cells, rows)
