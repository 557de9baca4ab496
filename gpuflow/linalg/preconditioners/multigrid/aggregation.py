"""Smoothed aggregation (Vaněk, Mandel and Brezina, 1996), for nodes of several unknowns."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.csr import index_dtype

from ....array.creation import arange, zeros
from ....array.sync import fetch
from ....kernels.kernel import kernel
from ....row_wise import launch
from ....sparse.matrix import Matrix, keeping_zeros
from ....sparse.slots import Slots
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
    node = arange(rows, dtype=index_dtype(rows)) // block
    group, count = aggregates(A if block == 1 else _node_graph(A, node, rows // block))
    group = group if block == 1 else group[node]
    slots = Slots(group, (group >= 0).astype(np.float32))
    if not (count := int(fetch([count], slots.vectors)[0])):
        return None
    members = slots.matrix(count)
    R = launch(_triangles(width), members.T, B, out=zeros((count, width * width), B.dtype))
    out = zeros(B.shape, index_dtype(count * width)), zeros(B.shape, B.dtype)
    slots = Slots(*launch(_basis, members, B, R, out=out))
    return Tentative(slots.matrix(count * width), R.reshape(-1, width))


def smoothed(A: Matrix, T: Matrix, weights: Any, is_hermitian: bool) -> tuple[Matrix, Matrix]:
    """P and R, each after a step of Jacobi's method with these weights."""
    rows, columns = A.coords

    def step(side: Any) -> Matrix:
        return A.with_values((rows == columns) - weights[side] * A.data).persist()

    P = keeping_zeros(step(rows) @ T)
    return P, P.H if is_hermitian else keeping_zeros(T.H.persist() @ step(columns))


def _node_graph(A: Matrix, node: Any, nodes: int) -> Matrix:
    """The sum of each block's magnitudes, in units that give A a diagonal of ones."""
    sizes = abs(A.diagonal()).astype(float)
    Q = Slots(node, np.where(sizes > 0, 1 / np.sqrt(sizes), 0)).matrix(nodes)
    return Q.T @ (abs(A).persist() @ Q)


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
