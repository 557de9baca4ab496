"""Brings the parts of an edge list together, to compare them with what is expected."""

import dask
import numpy as np
from scipy import sparse

from gpuflow.io.edge_parts import read_edge_parts


def read_graph(path, block_size="64 MiB", scheduler="threads", **options):
    """The adjacency and the ids."""
    with dask.config.set({"gpuflow.block-size": block_size}):
        read = read_edge_parts(path, scheduler=scheduler, **options)
    nodes, *chunks = dask.compute(read.nodes, *read.chunks, scheduler=scheduler)
    data, row, col = map(np.concatenate, zip(*chunks, strict=True))
    assert data.dtype == (bool if options.get("weight") is None else np.float64)
    assert row.dtype == col.dtype == np.int32
    assert nodes.dtype in (np.int64, object) and len(nodes) == read.count
    assert nodes.tolist() == sorted(set(nodes.tolist()))
    adjacency = sparse.coo_array((data, (row, col)), shape=(read.count, read.count))
    return adjacency.tocsr().astype(np.float64), nodes


def edges(path, **options):
    adjacency, nodes = read_graph(path, **options)
    return {(nodes[i], nodes[j]): value for (i, j), value in adjacency.todok().items()}
