"""CG in plain Dask, over SciPy CSR blocks that stay on the workers.

Each form returns a function of the iterations. That submits them all as one graph, with no test of
convergence, so the client is never in the loop.
"""

from itertools import pairwise
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np


def row_blocks(rows, count):
    return [slice(*ends) for ends in pairwise(rows * k // count for k in range(count + 1))]


def place(client, value, worker):
    return dask.delayed(client.scatter([value], workers=[worker], hash=False)[0])


def array_cg(client, matrix, b):
    """As a user of dask.array would write it."""
    homes = list(zip(client.nthreads(), row_blocks(len(b), len(client.nthreads())), strict=True))
    blocks = [place(client, matrix[rows], worker) for worker, rows in homes]
    parts = [place(client, b[rows], worker) for worker, rows in homes]

    def vector(pieces):
        shapes = [(rows.stop - rows.start,) for _, rows in homes]
        return da.concatenate(
            [da.from_delayed(*both, float) for both in zip(pieces, shapes, strict=True)]
        )

    def run(iterations):
        r = p = vector(parts)
        x, rr = 0 * r, (r * r).sum()
        for _ in range(iterations):
            pieces = p.to_delayed(optimize_graph=False)
            q = vector([dask.delayed(_product)(block, *pieces) for block in blocks])
            alpha = rr / (p * q).sum()
            x, r = x + alpha * p, r - alpha * q
            before, rr = rr, (r * r).sum()
            p = r + rr / before * p
        return client.compute(x).result()

    return run


def _product(block, *pieces):
    return block @ np.concatenate(pieces)


class _State(NamedTuple):
    """A worker's vectors. `p` has its own rows, and then the edge rows of every block."""

    x: np.ndarray
    r: np.ndarray
    p: np.ndarray
    q: np.ndarray
    rr: float


def delayed_cg(client, matrix, b):
    """As an expert would: fused tasks pinned to their rows, and two small exchanges an iteration.

    The edge rows of r travel with r.r, and each worker updates its own copy of the edges of p.
    """
    workers = list(client.nthreads())
    blocks, n = row_blocks(len(b), len(workers)), len(b)
    is_edge = np.zeros(n, bool)
    for rows in blocks:
        columns = matrix[rows].indices
        is_edge[columns[(columns < rows.start) | (columns >= rows.stop)]] = True
    matrices, edges, starts = [], [], []
    for worker, rows in zip(workers, blocks, strict=True):
        own, block = b[rows], matrix[rows]
        width = len(own) + np.count_nonzero(is_edge)
        position = len(own) + np.cumsum(is_edge) - 1
        position[rows] = np.arange(len(own))
        indices = position[block.indices].astype(block.indices.dtype)
        local = type(block)((block.data, indices, block.indptr), shape=(len(own), width))
        matrices.append(place(client, local, worker))
        edges.append(place(client, np.flatnonzero(is_edge[rows]), worker))
        starts.append(place(client, _State(0 * own, own, np.zeros(width), 0 * own, 1.0), worker))

    def on_each(function, *own, shared=()):
        tasks = []
        for worker, *arguments in zip(workers, *own, strict=True):
            with dask.annotate(workers=[worker]):
                tasks.append(dask.delayed(function)(*arguments, *shared))
        return tasks

    def run(iterations):
        states = starts
        for _ in range(iterations):
            states = on_each(_multiply, states, matrices, shared=on_each(_news, states, edges))
            states = on_each(_advance, states, shared=on_each(_curvature, states))
        x = client.compute(on_each(_answer, states), optimize_graph=False)
        return np.concatenate(client.gather(x))

    return run


def _news(state, edge):
    return state.r @ state.r, state.r[edge]


def _multiply(state, matrix, *news):
    rr = sum(part for part, _ in news)
    p = np.concatenate([state.r, *(edge for _, edge in news)])
    p += rr / state.rr * state.p
    return state._replace(p=p, q=matrix @ p, rr=rr)


def _curvature(state):
    return state.p[: len(state.q)] @ state.q


def _advance(state, *curvatures):
    alpha = state.rr / sum(curvatures)
    return state._replace(x=state.x + alpha * state.p[: len(state.x)], r=state.r - alpha * state.q)


def _answer(state):
    return state.x
