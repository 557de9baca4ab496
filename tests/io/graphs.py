"""Brings the parts of an edge list together, to compare them with what is expected."""

import dask
import numpy as np
from scipy import sparse

import gpuflow as gf
from gpuflow.io.edge_parts import read_edge_parts


def read_graph(path, block_size="64 MiB", scheduler="threads", **options):
    """The adjacency and the ids."""
    with dask.config.set({"gpuflow.block-size": block_size}):
        read = read_edge_parts(path, scheduler=scheduler, **options)
    nodes, *chunks = dask.compute(read.ids.joined(), *read.chunks, scheduler=scheduler)
    data, row, col = map(np.concatenate, zip(*chunks, strict=True))
    assert data.dtype == (np.float64 if read.weighted else bool)
    assert read.weighted or options.get("weight") is None
    assert row.dtype == col.dtype == np.int32
    assert nodes.dtype in (np.int64, object) and len(nodes) == read.ids.total
    assert nodes.tolist() == sorted(set(nodes.tolist()))
    adjacency = sparse.coo_array((data, (row, col)), shape=(len(nodes),) * 2)
    return adjacency.tocsr().astype(np.float64), nodes


def edges(path, **options):
    adjacency, nodes = read_graph(path, **options)
    return {(nodes[i], nodes[j]): value for (i, j), value in adjacency.todok().items()}


def through_engine(path, **options):
    """The same from `gf.read_edges`, with blocks so small that each worker gets some."""
    with dask.config.set({"gpuflow.block-size": 16}):
        read = gf.read_edges(path, **options)
    entries = read.matrix.to_scipy().todok().items()
    return {(read.nodes[i], read.nodes[j]): value for (i, j), value in entries}
