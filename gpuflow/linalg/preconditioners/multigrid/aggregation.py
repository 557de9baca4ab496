"""Smoothed aggregation (Vaněk, Mandel and Brezina, 1996), for nodes of several unknowns."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.csr import index_dtype

from ....array.creation import arange, zeros
from ....array.sync import fetch, persist
from ....kernels.kernel import kernel
from ....row_wise import launch
from ....sparse.matrix import Matrix, as_sparse, plain, unchecked_product
from ....sparse.slots import Slots
from ...trace_cache import traced_for_any_size
from .aggregates import aggregates

_DEPENDENT = 1e-9
"""What rounding may leave of a candidate that is a sum of earlier ones, against its size."""


class Tentative(NamedTuple):
    T: Matrix
    """Its columns are orthonormal or zero, and `T @ candidates` are the fine level's."""
    candidates: Any


def tentative(A: Matrix, block: int, B: Any) -> Tentative | None:
    """The prolongator before it is smoothed, unless no nodes are coupled."""
    rows, width = B.shape
    graph = abs(A) if block == 1 else _node_graph(A, block)
    *vectors, count = _members(plain(graph), block)
    if not (count := int(fetch([count], vectors)[0])):
        return None
    members = Slots(rows, *vectors).matrix(count)
    *vectors, candidates = _factorized(members, members.T, B, index_dtype(count * width))
    return Tentative(Slots(rows, *vectors).matrix(count * width), candidates)


@traced_for_any_size
def _members(graph: Matrix, block: int) -> tuple[Any, Any, Any]:
    """As slots, each row's aggregate; and their number."""
    group, count = aggregates(graph)
    group = group if block == 1 else (group[:, None] + zeros(block, group.dtype)).reshape(-1)
    return group, (group >= 0).astype(np.float32), count


@traced_for_any_size
def _factorized(members: Matrix, transpose: Matrix, B: Any, index: np.dtype) -> tuple[Any, ...]:
    """Q as slots, and R."""
    count, width = members.shape[1], B.shape[1]
    R = launch(_triangles(width), transpose, B, out=zeros((count, width * width), B.dtype))
    Q = launch(_basis, members, B, R, out=(zeros(B.shape, index), zeros(B.shape, B.dtype)))
    return *(x.reshape(-1) for x in Q), R.reshape(-1, width)


def smoothed(A: Matrix, T: Matrix, weights: Any, is_hermitian: bool) -> tuple[Matrix, Matrix]:
    """P and R, each after a step of Jacobi's method with these weights."""
    rows, columns = A.coords

    def step(side: Any) -> Matrix:
        return A.with_values((rows == columns) - weights[side] * A.data).persist()

    P = unchecked_product(step(rows), T)
    return P, P.H if is_hermitian else unchecked_product(T.H.persist(), step(columns))


def _node_graph(A: Matrix, block: int) -> Matrix:
    """The sum of each block's magnitudes, in units that give A a diagonal of ones."""
    rows, magnitudes = A.shape[0], abs(A)
    nodes = Slots(rows, *_nodes_and_units(A, block))
    persist(*nodes.vectors, as_sparse(magnitudes).values)
    Q = nodes.matrix(rows // block)
    return unchecked_product(Q.T, unchecked_product(magnitudes.persist(), Q))


@traced_for_any_size
def _nodes_and_units(A: Matrix, block: int) -> tuple[Any, Any]:
    sizes = abs(A.diagonal()).astype(float)
    nodes = arange(len(sizes), dtype=index_dtype(len(sizes))) // block
    return nodes, np.where(sizes > 0, 1 / np.sqrt(sizes), 0)


@cache
def _triangles(width: int) -> Any:
    @kernel(checked=False)
    def triangle(i: int, members: Any, B: Any, R: Any) -> None:
        """R of the QR factorisation of an aggregate's rows of B, by Givens's rotations."""
        x, sizes = np.zeros(width, B.dtype), np.zeros(width)
        for j, _ in members.row(i):
            for c in range(width):
                sizes[c] = max(sizes[c], np.float64(abs(B[j, c])))
        for j, _ in members.row(i):
            for c in range(width):
                x[c] = B[j, c]
            for c in range(B.shape[1]):
                pivot = R[i, c * width + c].real
                if abs(x[c]) > (0 if pivot else _DEPENDENT) * sizes[c]:
                    length = np.hypot(pivot, abs(x[c]))
                    cosine, sine = pivot / length, x[c] / length
                    for d in range(c, width):
                        r = R[i, c * width + d]
                        R[i, c * width + d] = cosine * r + np.conj(sine) * x[d]
                        x[d] = cosine * x[d] - sine * r

    return triangle


@kernel(checked=False)
def _basis(i: int, members: Any, B: Any, R: Any, columns: Any, values: Any) -> None:
    """Row i of Q, from `Q @ R = B`."""
    width = B.shape[1]
    for j, _ in members.row(i):
        for c in range(width):
            rest, pivot = B[i, c], R[j, c * width + c].real
            for d in range(c):
                rest -= values[i, d] * R[j, d * width + c]
            columns[i, c] = j * width + c
            if pivot != 0:
                values[i, c] = rest / pivot
