"""Arrays from Dask and to Dask. On a cluster, no chunk passes through the client."""

import uuid
import zlib
from typing import Any

import dask
import dask.array as da
import numpy as np

from gpuflow_workers.contract.dtypes import supported
from gpuflow_workers.contract.errors import InputError, WorkerLost
from gpuflow_workers.contract.splits import Split

from ..engine.data import Chunked, as_declared
from ..engine.engine import backend_of, current_backend
from ..lines import user_line
from ..trace import build
from ..trace.evaluate import evaluate
from ..trace.values import Value, engine_of, leaf
from .dask_collection import DaskCollection
from .hosts import is_lazy, is_shuffle, snapshot


def dask_arrays(*given: Any) -> list[da.Array]:
    """Computed, with the lengths of their chunks known. Hold them while their chunks are used."""
    for each in given:
        if is_lazy(each) and not hasattr(type(each), "ndim"):
            raise InputError(
                f"a {type(each).__name__} has no known shape; wrap it in dask.array.from_delayed"
            )
    arrays = [each.to_dask() if isinstance(each, DaskCollection) else each for each in given]
    _forbid_unpaired([each for each in given if isinstance(each, da.Array)], len(given))
    if at := [k for k, each in enumerate(given) if hasattr(each, "to_dask_array")]:
        from .dask_frames import aligned, as_array

        held = aligned([given[k] for k in at])
        for k, frame in zip(at, held, strict=True):
            arrays[k] = as_array(frame)
    return list(map(_with_lengths, current_backend().persist(*map(_renamed, arrays))))


def _forbid_unpaired(arrays: list[da.Array], together: int) -> None:
    """Each `.values` of a shuffled frame has a shuffle of its own, and no way back to the frame."""
    shuffles = [frozenset(filter(is_shuffle, _task_names(array))) for array in arrays]
    if any(shuffles) and not (len(arrays) == together > 1 and len(set(shuffles)) == 1):
        raise InputError(
            f"{user_line()}: this Dask array comes from a frame that is sorted, merged or grouped. "
            "Dask shuffles that anew for each array, so their rows would not match. Give the "
            "frame's columns themselves, without .values, or call frame = frame.persist() first"
        )


def _task_names(array: da.Array) -> set[Any]:
    """A frame's tasks are materialised already, and those of other layers need not be."""
    layers = (layer for layer in array.dask.layers.values() if layer.is_materialized())
    return {key[0] if isinstance(key, tuple) else key for layer in layers for key in layer}


def _renamed(given: Any) -> da.Array:
    """Under its own keys, Dask might still have what the source held at an earlier call."""
    array = da.asarray(given)
    return array.map_blocks(
        lambda chunk: chunk, name=f"gpuflow-read-{uuid.uuid4().hex}", meta=array
    )


def _with_lengths(array: da.Array) -> da.Array:
    if not np.isnan(array.size):
        return array
    shapes = current_backend().compute(*map(dask.delayed(np.shape), array.to_delayed().flat))
    grid = np.reshape(shapes, (*array.numblocks, array.ndim))
    edges = (np.moveaxis(grid[..., axis], axis, 0) for axis in range(array.ndim))
    chunks = tuple(tuple(edge.reshape(len(edge), -1)[:, 0].tolist()) for edge in edges)
    return da.Array(array.dask, array.name, chunks, meta=array)


def from_dask(given: Any) -> Value:
    backend, (array,) = current_backend(), dask_arrays(given)
    dtype = supported(array.dtype)
    chunks = array.map_blocks(_chunk, dtype, meta=np.empty((0,) * array.ndim, dtype))
    if backend.client and array.ndim:
        return leaf(Chunked(_sealed(*backend.persist(chunks))), tuple(map(int, array.shape)), dtype)
    host = as_declared(np.asarray(*backend.compute(chunks)), array.shape)
    return leaf(host, host.shape, host.dtype)


def _sealed(array: da.Array) -> da.Array:
    """Dask computes a lost chunk again, from a source that may have changed by then."""
    sums = current_backend().compute(*map(dask.delayed(_checksum), array.to_delayed().flat))
    expected = np.reshape(sums, array.numblocks)
    return array.map_blocks(_unchanged, expected=expected, meta=array)


def _checksum(chunk: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(chunk).data)


def _unchanged(chunk: np.ndarray, expected: np.ndarray, block_id: tuple[int, ...] = ()) -> Any:
    if _checksum(chunk) != expected[block_id]:
        raise WorkerLost("a Dask array lost a chunk, and its source now gives other values")
    return chunk


def _chunk(values: Any, dtype: np.dtype) -> np.ndarray:
    values = snapshot(values)
    if not np.can_cast(values.dtype, dtype):
        raise InputError(f"a Dask array declares dtype {dtype}, but has a chunk of {values.dtype}")
    return values.astype(dtype, copy=False)


def to_dask(value: Value, twice: bool = False) -> da.Array:
    """An even split gives regular chunks, which Zarr needs. Held `twice`, they outlive a worker."""
    backend: Any = backend_of(engine_of([value]))
    if not (backend.client and value.shape and value.shape[0]):
        return da.from_array(evaluate([value], fetch=True)[0], name=False)
    value = build.resplit(value, Split.even(value.shape[0], backend.ranks))
    evaluate([value], fetch=False)

    def read() -> tuple[Split, list[Any]]:
        split = Split.even(value.shape[0], backend.ranks)
        return split, backend.chunks(backend.laid_out(value.data, split), twice)

    split, futures = backend.retry_on_loss(read, lambda: [value.data])
    meta = np.empty((0,) * len(value.shape), value.dtype)
    pairs = zip(futures, split.sizes, strict=True)
    return da.concatenate(
        [da.from_delayed(f, (n, *value.shape[1:]), meta=meta) for f, n in pairs if n]
    )
