"""A graph's matrix, and what is cached with it so that a second search starts at once."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import numpy as np
from scipy.sparse import issparse

from gpuflow_workers.contract.errors import InputError

from ..array.array import Array, as_value
from ..array.creation import ones
from ..array.loops import loop
from ..engine.titles import setting_up
from ..sparse.constructors import csr
from ..sparse.derived import derived
from ..sparse.frontiers import Frontier
from ..sparse.matrix import Matrix, as_sparse, of_sparse, plain
from ..sparse.terms import on_union
from ..sparse.valued import Sparse
from ..trace.tracing import forbid_traced, outside_loops

T = TypeVar("T")
MOST_NODES = np.iinfo(np.int32).max


class Graph:
    """A matrix with its transpose, which a `traced_once` function cannot make for itself."""

    def __init__(self, outgoing: Matrix, incoming: Matrix) -> None:
        self.matrix, self.nodes = outgoing, outgoing.shape[0]
        # The way back is a second handle, since a reference cycle would hold device memory.
        vars(outgoing)["T"], vars(incoming)["T"] = incoming, plain(outgoing)

    @property
    def _made_of(self) -> tuple[Any, ...]:
        return Graph, self.matrix, self.matrix.T


def as_matrix(csgraph: Any, is_weighted: bool = False) -> Matrix:
    """Converts a graph to a square matrix, with SciPy's meaning of an edge.

    In a dense array, a zero, a NaN or an infinity is no edge, and in a masked array a masked entry
    is none. In a sparse matrix, an infinite weight is an edge only if the weights are ignored.
    """
    if issparse(csgraph) and csgraph.dtype.kind == "f" and np.isposinf(csgraph.tocsr().data).any():
        edges = csgraph.tocoo()
        is_open = edges.data != np.inf
        at = is_open if is_weighted else slice(None)
        weights, ends = np.where(is_open, edges.data, 1)[at], (edges.row[at], edges.col[at])
        A = csr((weights, ends), shape=edges.shape)
    elif np.ma.isMaskedArray(csgraph) and csgraph.ndim == 2:
        places = np.nonzero(~np.ma.getmaskarray(csgraph))
        A = csr((csgraph.data[places], places), shape=csgraph.shape)
    elif isinstance(csgraph, np.ndarray | Array) or (
        type(csgraph) is list and np.ndim(csgraph) == 2
    ):
        A = csr(np.nan_to_num(csgraph, posinf=0, neginf=0))
    else:
        A = csr(csgraph)
    if A.shape[0] != A.shape[1] or A.shape[0] >= MOST_NODES:
        raise InputError(f"a graph's matrix is square, with under 2**31 rows, not {A.shape}")
    return A


def kept(function: Callable[[Matrix], T]) -> Callable[[Matrix], T]:
    """Makes a function part of a graph's set-up, which runs once for each matrix."""

    def set_up(A: Matrix) -> T:
        forbid_traced([as_value(as_sparse(A).values)])
        with outside_loops(), setting_up():
            return function(A)

    @wraps(function)
    def call(A: Matrix) -> T:
        return derived(A, function, lambda: set_up(A))

    return call


def _graph(A: Matrix) -> Graph:
    return Graph(A := plain(A), plain(A.T))


directed_graph = kept(_graph)


@kept
def undirected_graph(A: Matrix) -> Graph:
    """The graph with each edge going both ways. Of two opposite edges, the lighter counts."""
    sides = [as_sparse(A), as_sparse(A).transposed()]
    pattern, (there, back) = on_union([(side.pattern, side.values) for side in sides])
    _, has = on_union([(side.pattern, ones(A.nnz, bool)) for side in sides])
    lighter: Any = np.where(has[0] & (~has[1] | (there < back)), there, back)
    return _symmetric(Sparse(pattern, lighter))


@kept
def undirected_pattern(A: Matrix) -> Graph:
    """The undirected graph without weights, which is quicker to make."""
    edges = A.with_values(ones(A.nnz, bool)).persist()
    return _symmetric(as_sparse(edges + edges.T))


def _symmetric(edges: Sparse) -> Graph:
    (stored := edges.stored()).pattern.declare_symmetric()
    return _graph(of_sparse(stored))


def spread(start: Frontier, A: Matrix, steps: int, multiply: Any) -> Frontier:
    """Advances a frontier until it is empty, for at most `steps` steps."""
    return loop(
        lambda old: old.advance(A, multiply=multiply),
        start,
        steps=steps,
        until=lambda f: f.size == 0,
    )
