"""Brings a matrix from this process to the workers. One that is on their GPU stays there."""

from collections.abc import Callable
from functools import partial
from threading import Event
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpuflow_workers.contract.canonical import unchecked
from gpuflow_workers.contract.dtypes import DTYPES
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Shape
from gpuflow_workers.contract.splits import MOST_ROWS, Split
from gpuflow_workers.jobs.matrices import check_rows
from gpuflow_workers.support.arrays import is_cupy

from ..array.array import Array, as_value
from ..array.sync import computed, known, known_ends, sync_in
from ..array.updates import segment_reduce
from ..engine.data import Stored
from ..engine.engine import current_backend
from ..lines import user_line
from ..split import MatrixSplit, of_rows
from ..trace import build
from ..trace.tracing import kept_between_traces
from . import recipes
from .patterns import Pattern, index_map
from .sources import canonical_csr
from .valued import Sparse, finite

_MANY_TRIPLES = 1 << 22


def new_pattern(
    recipe: Callable[..., Stored], *source: Any, split: MatrixSplit | None = None, **once: Any
) -> Pattern:
    """Makes a pattern by a recipe. Without an explicit split, it first takes on new workers."""
    backend = current_backend()
    if split is None:
        backend.welcome()
    else:
        once["split"] = of_rows(split)
    return Pattern(backend.make(recipe, *source, **once), split)


def taken_in(source: Any, shape: Shape | None = None, split: MatrixSplit | None = None) -> Sparse:
    """Copies a matrix in. One that fails the device's check goes to the host, to name the fault."""
    is_usable = _is_on_our_gpu(getattr(source, "data", None)) and shape in (None, source.shape)
    if is_usable and (sparse := _from_cupy(source, split)):
        return sparse
    reordered = Event()
    rows = canonical_csr(source, shape, on_reordering=reordered.set)
    return Sparse(new_pattern(recipes.whole, rows, split=split), keeps_order=not reordered.is_set())


def borrowed(source: csr_array) -> Sparse:
    """Takes a matrix in with no copy on the host. It must not change while the result is in use."""
    backend = current_backend()
    if (
        not backend.client
        and backend.device != "reference"
        and (rows := unchecked(source)) is not None
    ):
        pattern = new_pattern(recipes.whole, rows)
        if backend.ask_about(pattern.stored, check_rows) == ["canonical"]:
            return Sparse(pattern)
    return Sparse(new_pattern(recipes.whole, canonical_csr(source, None, copy=False)))


def _is_on_our_gpu(array: Any) -> bool:
    backend = current_backend()
    return is_cupy(array) and hasattr(array, "flags") and backend.can_read(array)


def stays_on_devices(*triples: Any) -> bool:
    return any(isinstance(x, Array) or _is_on_our_gpu(x) for x in triples)


def are_worth_sending(data: Any, rows: Any, columns: Any) -> bool:
    """Whether the workers would sort these host triples sooner than this process."""
    backend, triples = current_backend(), (data, rows, columns)
    return (
        (backend.device == "cuda" or backend.ranks > 1)
        and all(type(x) is np.ndarray and x.shape == data.shape for x in triples)
        and data.size > _MANY_TRIPLES
        and rows.dtype.kind == columns.dtype.kind == "i"
    )


def _from_cupy(source: Any, split: MatrixSplit | None) -> Sparse | None:
    if source.format not in ("csr", "csc"):
        triples = source.tocoo()
        return assemble(triples.data, triples.row, triples.col, source.shape, split)
    is_csc, arrays = source.format == "csc", (source.indptr, source.indices, source.data)
    shape = source.shape[::-1] if is_csc else source.shape
    is_laid_out = [(a.shape, a.dtype.kind) for a in arrays[:2]] == [
        ((shape[0] + 1,), "i"),
        (source.data.shape, "i"),
    ]
    if not (is_laid_out and source.dtype in DTYPES and max(shape) <= MOST_ROWS):
        return None
    import cupy

    cupy.cuda.get_current_stream().synchronize()  # the engine copies on a stream of its own
    pattern = new_pattern(recipes.from_device, arrays, shape, split=None if is_csc else split)
    (verdict,) = pattern.backend.ask_about(pattern.stored, check_rows)
    if verdict == "unsorted":
        rows, columns = pattern.coords[:: -1 if is_csc else 1]
        return assemble(pattern.stored_values, rows, columns, source.shape, split)
    if verdict != "canonical":
        return None
    if is_csc:
        return Sparse(Pattern(pattern.made(recipes.transposed), split), keeps_order=False)
    return Sparse(pattern)


def assemble(
    data: Any,
    rows: Any,
    columns: Any,
    shape: Shape | None,
    split: MatrixSplit | None,
) -> Sparse:
    """A matrix from triples. The pattern is made now, and traced values follow as lazy sums."""
    data, rows, columns = map(sync_in, (data, rows, columns))
    if not (data.ndim == 1 and data.shape == rows.shape == columns.shape):
        shapes = f"{data.shape}, {rows.shape}, {columns.shape}"
        raise InputError(f"data, row and col must be vectors of one length, not of shapes {shapes}")
    if not len(data):
        if shape is None:
            raise InputError(f"{user_line()}: a matrix with no entries needs a shape")
        return Sparse(new_pattern(recipes.whole, csr_array(shape, dtype=data.dtype), split=split))
    if not as_value(data).trace:
        shape, even = (
            _enclosing(rows, columns, shape),
            Split.even(len(data), current_backend().ranks),
        )
        vectors = (computed(x, even) for x in (rows, columns, data))
        pattern = new_pattern(partial(recipes.of_triples, shape), *vectors, split=split)
        return Sparse(pattern, keeps_order="reordered" not in pattern.stored.notes)
    pattern, ids, is_in_order = _analysed_once(rows, columns, shape, split)
    values = Array(segment_reduce(as_value(data), as_value(ids), pattern.nnz, "add"))
    return Sparse(pattern, finite(values), keeps_order=is_in_order)


_Analysed = tuple[Pattern, Array, bool]
"""A pattern, each triple's entry in it, and whether the triples were already in its order."""


def _analysed_once(rows: Array, columns: Array, *options: Any) -> _Analysed:
    """Analyses coordinates once for all the traces of a loop's step."""
    kept = kept_between_traces()
    for own_rows, own_columns, own_options, analysed in kept:
        if own_options == options and _is_same(own_rows, rows) and _is_same(own_columns, columns):
            return analysed
    kept.append((rows, columns, options, analysed := _analysed(rows, columns, *options)))
    return analysed


def _is_same(first: Array, second: Array) -> bool:
    a, b = as_value(first), as_value(second)
    are_on_host = type(a.data) is type(b.data) is np.ndarray
    return a is b or (are_on_host and a.dtype == b.dtype and np.array_equal(a.data, b.data))


def _analysed(
    rows: Array, columns: Array, shape: Shape | None, split: MatrixSplit | None
) -> _Analysed:
    shape = _enclosing(rows, columns, shape)
    even = Split.even(len(rows), current_backend().ranks)
    coordinates = computed(rows, even), computed(columns, even)
    pattern = new_pattern(partial(recipes.of_coordinates, shape), *coordinates, split=split)
    ids = index_map(pattern.made(recipes.located, *coordinates))
    is_in_order = pattern.nnz == len(rows) and all(
        known((ids == Array(build.iota(len(ids)))).all()) or ()
    )
    return pattern, ids, is_in_order


def _enclosing(rows: Array, columns: Array, shape: Shape | None) -> Shape:
    """The given shape, or the smallest that fits. Raises if an index is outside it."""
    extents = []
    for axis, (name, ids) in enumerate({"row": rows, "column": columns}.items()):
        if ids.dtype.kind != "i":
            raise InputError(f"the row and column indices are not integers, but {ids.dtype}")
        if (ends := known_ends(ids)) is None:
            raise InputError(
                f"{user_line()}: the {name} indices change in a loop, but a pattern is fixed. Give "
                "every place that may have an entry, and let the values of the others be zero"
            )
        extents.append(shape[axis] if shape else int(ends[1]) + 1)
        for outside in (end for end in ends if not 0 <= end < extents[-1]):
            inside = f"a matrix of shape {shape}" if shape else "the matrix"
            raise InputError(f"{user_line()}: {name} index {outside} is outside {inside}")
    return tuple(extents)
