"""PageRank, by power iteration."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError, NotConverged

from .array.array import Array, as_value
from .array.hosts import is_lazy
from .array.loops import loop
from .array.sync import check, on_host, sync_in
from .engine.titles import blaming_last_job
from .linalg.arguments import require_at_least_zero, step_limit, with_info
from .linalg.info import Reason, TracedInfo
from .sparse.constructors import csr
from .sparse.derived import derived
from .sparse.matrix import Matrix, as_sparse, of_sparse
from .trace.tracing import deferred, forbid_traced, outside_loops

ALPHA, TOL = 0.85, 1e-10
_LEAST_LIMIT = 1000
_ADVICE = {"maxiter": "raise maxiter, lower alpha or loosen tol"}
_USABLE = "must be finite, not negative, and not all zero"


def pagerank(
    A: Any,
    *,
    alpha: float = ALPHA,
    tol: float = TOL,
    maxiter: int | None = None,
    personalization: Any = None,
) -> Any:
    """The nodes' scores, which sum to 1, in A's kind. `A[i, j]` weighs the edge from i to j.

    A walker follows an edge with probability `alpha`. Otherwise, and from a node with no edges, it
    jumps to a node drawn by `personalization`, uniformly by default. The iteration ends when the
    scores change by at most `tol` in all, and raises `gf.NotConverged` after `maxiter` steps. The
    default allows as many as any graph can need with this `alpha` and `tol`.

    `personalization` is a weight for each node, or `{row: weight}`. Each column of an `(n, k)`
    array, dense or sparse, is one: they give `(n, k)` scores, and each meets `tol` on its own.

    >>> gf.pagerank(np.array([[0, 1], [0, 0]]), alpha=0.5).round(6)
    array([0.4, 0.6])
    """
    scores, info = rank_nodes(A, alpha, tol, maxiter, personalization)
    if isinstance(info, TracedInfo):
        return check(
            info.converged,
            scores,
            NotConverged(f"PageRank has not converged: {_ADVICE['maxiter']}"),
        )
    if not info.converged:
        failed = [j for j, column in enumerate(info.columns) if not column.converged]
        where = f", first in column {failed[0]}" if failed else ""
        raise NotConverged(f"PageRank{where}: {info.summary}", scores, info)
    return scores


def rank_nodes(
    A: Any, alpha: float, tol: float, maxiter: int | None, personalization: Any = None
) -> tuple[Any, Any]:
    """The scores, converged or not, and an `Info` whose residual is their last change."""
    require_settings(alpha, tol)
    limit = step_limit(_enough_steps(alpha, tol) if maxiter is None else maxiter)
    with deferred():
        ending = _walk(csr(A), alpha, tol, limit, personalization)
    return with_info("pagerank", *ending, like=A, advice=_ADVICE)


def require_settings(alpha: float, tol: float) -> None:
    require_at_least_zero(tol=tol)
    if not 0 <= alpha <= 1:
        raise InputError(f"alpha must be from 0 to 1, not {alpha!r}")


def _enough_steps(alpha: float, tol: Any) -> int:
    """The first change is at most 2, and each is at most `alpha` of the last, but for rounding."""
    if not 0 < alpha < 1:
        return _LEAST_LIMIT
    eps = float(np.finfo(float).eps)
    least = eps if isinstance(tol, Array) else min(max(float(tol), eps), 1)
    return max(_LEAST_LIMIT, math.ceil(math.log(least / 4) / math.log(alpha)))


class _State(NamedTuple):
    """With several personalisations, each scalar is a vector."""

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
    forbid_traced([as_value(edges.values)])
    with outside_loops():
        spread = derived(A, "spread", lambda: _inverse_out_weights(of_sparse(edges)))
    incoming = of_sparse(edges.transposed())
    jump = 1 / A.shape[0] if personalization is None else _distribution(personalization, A.shape[0])
    columns = np.shape(jump)[1:]
    if columns:
        spread = spread[:, None]

    def state(scores: Any, change: Any, iterations: Any) -> _State:
        stranded = np.where(spread == 0, scores, 0).sum(axis=0)
        return _State(scores, scores * spread, stranded, change, iterations)

    def step(old: _State) -> _State:
        scores = alpha * (incoming @ old.shares) + (alpha * old.stranded + (1 - alpha)) * jump
        change = abs(scores - old.scores).sum(axis=0)
        if not columns:
            return state(scores, change, old.iterations + 1)
        # A column that has converged rests, so that it does not depend on the others.
        rests = old.change <= tol
        scores, change = np.where(rests, old.scores, scores), np.where(rests, old.change, change)
        return state(scores, change, old.iterations + ~rests)

    def settled(state: _State) -> Any:
        return (state.change.max() if columns else state.change) <= tol

    counts = (np.full(columns, np.inf), np.zeros(columns, np.int64)) if columns else (np.inf, 0)
    start = state(np.zeros_like(spread) + jump, *counts)
    end = loop(step, start, steps=maxiter, until=settled)
    reason = np.where(end.change <= tol, int(Reason.CONVERGED), int(Reason.MAXITER))
    return end.scores, reason, end.iterations, end.change


def _inverse_out_weights(A: Matrix) -> Array:
    """In double precision whatever A's, since single cannot reach the default tolerance."""
    if A.shape[0] != A.shape[1] or not A.shape[0]:
        raise InputError(
            f"a graph's matrix is square and has a node, but this has shape {A.shape}; "
            "gf.read_edges makes one from a table of edges"
        )
    if A.dtype.kind == "c":
        raise InputError("edge weights must be real")
    with blaming_last_job():
        if A.nnz and A.dtype != bool and (least := A.data.min().compute()) < 0:
            row = int(A.coords[0][A.data.argmin()])
            raise InputError(f"edge weights cannot be negative, but row {row} has {least}")
    totals = A.sum(axis=1, dtype=np.float64)
    inverse = np.where(totals > 0, 1 / totals, 0)
    error = InputError("a node's weights are too large or too small for float64; rescale them")
    return check(np.isfinite(totals) & np.isfinite(inverse), inverse, error)


def _distribution(given: Any, nodes: int) -> Array:
    if isinstance(given, Mapping):
        given = _by_row(given, nodes)
    elif hasattr(given, "iloc") and not is_lazy(given) and not given.index.is_monotonic_increasing:
        raise InputError(
            "personalization is read by position, but its index is not sorted as the nodes are; "
            "give its .reindex(edges.nodes, fill_value=0), or its .to_numpy() if it is in order"
        )
    weights = given if hasattr(given, "toarray") else sync_in(given)
    is_by_node = weights.shape[:1] == (nodes,) and weights.ndim <= 2
    if not is_by_node or 0 in weights.shape or weights.dtype.kind == "c":
        raise InputError(
            f"personalization must have a real weight for each of the {nodes} nodes, in one or "
            f"more columns, but is {weights.dtype} of shape {weights.shape}"
        )
    if not isinstance(weights, Array):
        weights = sync_in(weights.toarray())
    total = weights.astype(np.float64).sum(axis=0)
    usable = (weights.min(axis=0) >= 0) & (total > 0) & (total < np.inf)
    if weights.ndim == 1:
        return check(usable, weights / total, InputError(f"personalization {_USABLE}"))
    # A check's message is fixed before the values are known, so it could not name the column.
    return weights / on_host(_usable_totals, total, usable, like=total)


def _usable_totals(totals: np.ndarray, usable: np.ndarray) -> np.ndarray:
    if not usable.all():
        raise InputError(f"column {usable.argmin()} of personalization {_USABLE}")
    return totals


def _by_row(given: Mapping[Any, Any], nodes: int) -> np.ndarray:
    weights = np.zeros(nodes)
    for node, weight in given.items():
        if not (isinstance(node, Integral) and 0 <= int(node) < nodes):
            raise InputError(
                f"personalization has {node!r}, but the rows are 0 to {nodes - 1}; "
                "edges.rows(id) finds the row of an id"
            )
        if not (isinstance(weight, Real) and 0 <= float(weight) < np.inf):
            raise InputError(f"personalization gives node {node} the weight {weight!r}")
        weights[int(node)] = weight
    return weights
