"""Arrays from Dask and to Dask. On a cluster, no chunk passes through the client."""

from typing import Any

import dask.array as da
import numpy as np

from gpuflow_workers.errors import InputError
from gpuflow_workers.ir import Var
from gpuflow_workers.splits import Split

from ..engine.data import Chunked, as_declared
from ..engine.engine import backend_of, current_backend
from . import build
from .evaluate import evaluate
from .hosts import as_dask_array, require_two_dimensions, snapshot, supported
from .values import Value, engine_of, leaf


def from_dask(given: Any) -> Value:
    backend = current_backend()
    array = as_dask_array(given, backend.scheduler)
    require_two_dimensions(array.shape)
    dtype = supported(array.dtype)
    chunks = array.map_blocks(_chunk, dtype, meta=np.empty((0,) * array.ndim, dtype))
    if backend.client and array.ndim:
        return leaf(Chunked(backend.client.persist(chunks)), tuple(map(int, array.shape)), dtype)
    host = as_declared(snapshot(chunks.compute(scheduler=backend.client)), array.shape)
    return leaf(host, host.shape, host.dtype)


def _chunk(values: Any, dtype: np.dtype) -> np.ndarray:
    values = snapshot(values)
    if not np.can_cast(values.dtype, dtype):
        raise InputError(f"a Dask array declares dtype {dtype}, but has a chunk of {values.dtype}")
    return values.astype(dtype, copy=False)


def to_dask(value: Value) -> da.Array:
    """An even split gives regular chunks, which Zarr needs."""
    backend: Any = backend_of(engine_of([value]))
    if not (backend.client and value.shape and value.shape[0]):
        return da.from_array(evaluate([value], fetch=True)[0], name=False)
    split = Split.even(value.shape[0], backend.ranks)
    value = build.resplit(value, split)
    evaluate([value], fetch=False)
    futures = backend.chunks(value.data, Var(0, value.shape, value.dtype, value.layout))
    meta = np.empty((0,) * len(value.shape), value.dtype)
    pairs = zip(futures, split.sizes, strict=True)
    return da.concatenate(
        [da.from_delayed(f, (n, *value.shape[1:]), meta=meta) for f, n in pairs if n]
    )
