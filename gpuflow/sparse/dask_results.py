"""A matrix as a Dask array. On a cluster, no chunk passes through the client."""

import uuid
from typing import Any

import dask.array as da
from scipy.sparse import csr_array

from .valued import Sparse


def to_dask(sparse: Sparse) -> da.Array:
    backend: Any = sparse.pattern.backend
    (rows, columns), meta = sparse.pattern.shape, csr_array((0, 0), dtype=sparse.values.dtype)
    if backend.client and rows:
        stored = sparse.stored().pattern.stored

        def read() -> list[tuple[Any, int]]:
            blocks = zip(backend.row_blocks(stored), stored.rows.sizes, strict=True)
            return [(future, height) for future, height in blocks if height]

        blocks = backend.retry_on_loss(read, lambda: [stored])
    else:
        blocks = [(sparse.to_scipy(), rows)]
    name, heights = f"gpuflow-rows-{uuid.uuid4().hex}", tuple(height for _, height in blocks)
    graph = {(name, at, 0): block for at, (block, _) in enumerate(blocks)}
    return da.Array(graph, name, (heights, (columns,)), meta=meta)
