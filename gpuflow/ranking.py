"""PageRank, by power iteration."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpuflow_workers.errors import InputError, NotConverged

from .graph.array import Array
from .graph.constructors import csr
from .graph.loops import loop
from .graph.matrix import Matrix, as_sparse, of_sparse
from .graph.sync import check, sync_in
from .graph.tracing import outside_loops
from .linalg.arguments import require_at_least_zero, step_limit, with_info
from .linalg.info import Reason, TracedInfo

ALPHA, TOL, MAXITER = 0.85, 1e-10, 1000

_spreads: WeakKeyDictionary[Matrix, Array] = WeakKeyDictionary()
"""Kept on the devices for as long as the graph, which is often ranked many times."""


def pagerank(
    A: Any,
    *,
    alpha: float = ALPHA,
    tol: float = TOL,
    maxiter: int = MAXITER,
    personalization: Any = None,
) -> Any:
    """The nodes' scores, which sum to 1, in A's kind. `A[i, j]` weighs the edge from i to j.

    A walker follows an edge with probability `alpha`. Otherwise, and from a node with no edges, it
    jumps to a node drawn by `personalization`, uniformly by default. The iteration ends when the
    scores change by at most `tol` in all, and raises `gf.NotConverged` after `maxiter` steps.
    """
    scores, info = rank_nodes(A, alpha, tol, maxiter, personalization)
    if isinstance(info, TracedInfo):
        return check(info.converged, scores, NotConverged(f"PageRank: over {maxiter} iterations"))
    if not info.converged:
        raise NotConverged(f"PageRank: {info.summary}", scores, info)
    return scores


def rank_nodes(
    A: Any, alpha: float, tol: float, maxiter: int, personalization: Any = None
) -> tuple[Any, Any]:
    """The scores, converged or not, and an `Info` whose residual is their last change."""
    require_at_least_zero(tol=tol)
    if not 0 <= alpha <= 1:
        raise InputError(f"alpha must be from 0 to 1, not {alpha!r}")
    return with_info(*_walk(csr(A), alpha, tol, step_limit(maxiter), personalization), like=A)


class _State(NamedTuple):
    scores: Any
    shares: Any
    """What a node gives along an edge of weight 1."""
    stranded: Any
    """The score of the nodes with no edges."""
    change: Any
    iterations: Any


def _walk(
    A: Matrix, alpha: float, tol: float, maxiter: int, personalization: Any
) -> tuple[Any, Any, Any, Any]:
    edges = as_sparse(A)
    if A not in _spreads:
        with outside_loops():
            _spreads[A] = _inverse_out_weights(of_sparse(edges))
    spread, incoming = _spreads[A], of_sparse(edges.transposed())
    jump = 1 / A.shape[0] if personalization is None else _distribution(personalization, A.shape[0])

    def state(scores: Any, change: Any, iterations: Any) -> _State:
        stranded = np.where(spread == 0, scores, 0).sum()
        return _State(scores, scores * spread, stranded, change, iterations)

    def step(old: _State) -> _State:
        scores = alpha * (incoming @ old.shares) + (alpha * old.stranded + (1 - alpha)) * jump
        return state(scores, abs(scores - old.scores).sum(), old.iterations + 1)

    start = state(np.zeros_like(spread) + jump, np.inf, 0)
    end = loop(step, start, steps=maxiter, until=lambda state: state.change <= tol)
    reason = np.where(end.change <= tol, int(Reason.CONVERGED), int(Reason.MAXITER))
    return end.scores, reason, end.iterations, end.change


def _inverse_out_weights(A: Matrix) -> Array:
    """In double precision whatever A's, since single cannot reach the default tolerance."""
    if A.shape[0] != A.shape[1] or not A.shape[0]:
        raise InputError(f"a graph's matrix is square and has a node, but this has shape {A.shape}")
    if A.dtype.kind == "c":
        raise InputError("edge weights must be real")
    least, row = as_sparse(A).smallest() or (0, 0)
    if least < 0:
        raise InputError(f"edge weights cannot be negative, but row {row} has {least}")
    totals = A.sum(axis=1, dtype=np.float64)
    inverse = np.where(totals > 0, 1 / totals, 0)
    error = InputError("a node's weights are too large or too small for float64; rescale them")
    return check(np.isfinite(totals) & np.isfinite(inverse), inverse, error)


def _distribution(given: Any, nodes: int) -> Array:
    weights = sync_in(given)
    if weights.shape != (nodes,) or weights.dtype.kind == "c":
        raise InputError(f"personalization must have a real weight for each of the {nodes} nodes")
    total = weights.astype(np.float64).sum()
    error = InputError("personalization must be finite, not negative, and not all zero")
    return check((weights.min() >= 0) & (total > 0) & (total < np.inf), weights / total, error)
