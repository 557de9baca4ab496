"""Coarsens a matrix, level after level, where it lies."""

from typing import Any, NamedTuple, cast

import numpy as np

from gpuflow_workers.support.host_memory import without_collecting

from ....array.creation import arange
from ....array.sync import fetch, sync_in
from ....engine.engine import current_engine
from ....sparse.matrix import Matrix, as_sparse, diags, is_traced, of_sparse, plain
from ....trace.tracing import deferred
from ...operators import as_operator, inexact, is_hermitian
from ...trace_cache import traced_for_any_size
from ..ilu import Factors
from ..jacobi import nonzero_diagonal
from . import aggregation, classical
from .coarsest import inverse
from .grids import Grid, Kind
from .structure import Traits, block_size, has_hubs, is_nearly_symmetric, lacks_dominance

_LEAST_SHRINKING = 0.9
"""A level with more of the rows than this does not repay its place in the cycle."""
_MOST_GROWTH, _MOST_COMPLEXITY = 2.5, 5
"""Of the entries: from one level to the next, and of all the levels against the first."""
_MOST_AGGREGATES_A_ROW = 8
"""On average, in a smoothed prolongator. A mesh has about half as many."""
_SMALL_ENTRIES = 20_000
"""A level this small may be dense."""
_PROLONGATOR_DAMPING = 1.5
_MOST_CONDITION_IN_SINGLE = 1e10
"""Rounding a level changes the cycle by about the root of this, times the rounding error."""
_SINGLE_RANGE = 1e24
_MANY_ENTRIES, _MANY_ON_A_GPU = 1 << 18, 1 << 20


class Settings(NamedTuple):
    method: str
    smoother: str
    max_coarse: int
    max_levels: int
    traits: Traits | None = None
    """If they are known already."""


class Hierarchy(NamedTuple):
    kind: Kind
    grids: list[Grid]
    inverse: Any
    """The last level's, as a dense array, unless that is too large."""
    is_single: bool
    """Whether single precision can hold the levels."""

    def rounded(self, x: Any) -> Any:
        """A matrix or an array of a level, in the precision that the cycle reads it in."""
        dtype = np.dtype(np.float32) if self.is_single else np.finfo(self.kind.dtype).dtype
        dtype = np.result_type(dtype, np.complex64) if x.dtype.kind == "c" else dtype
        is_narrow = x.dtype.kind in "fc" and x.dtype.itemsize <= dtype.itemsize
        return x if is_narrow else x.astype(dtype)

    def as_read(self, x: Any, of: Matrix) -> Any:
        """It is rounded if that saves time, or would otherwise widen the cycle."""
        return x if not is_large(of) and np.can_cast(x.dtype, self.kind.dtype) else self.rounded(x)


def coarsened(A: Matrix, B: Any, settings: Settings) -> Hierarchy:
    """It has a few sync points for each level, so a cluster runs it as a driver."""
    with deferred(), without_collecting():
        kind, block, finest = surveyed(A, settings.method, B is not None, settings.traits)
        kind = kind._replace(smoother=_smoother(settings.smoother, finest.A, kind))
        grids = _Coarsening(kind, block, B).grids(finest, settings.max_coarse, settings.max_levels)
        return completed(kind, grids, settings.max_coarse)


def _smoother(asked: str, A: Matrix, kind: Kind) -> str:
    """Jacobi's method hardly damps convection whose rows are not diagonally dominant."""
    if asked != "auto":
        return asked
    is_convective = not kind.is_hermitian and fetch([lacks_dominance(A)])[0]
    return "ilu" if is_convective and not fetch([is_nearly_symmetric(A)])[0] else "jacobi"


def surveyed(
    A: Matrix, method: str, has_candidates: bool = False, traits: Traits | None = None
) -> tuple[Kind, int, Grid]:
    """With the number of unknowns at a node."""
    A = plain(A)
    is_symmetric, is_skewed, block = traits or _traits(A)
    if method == "auto":
        is_scalar = not (has_candidates or block > 1 or is_skewed or A.dtype.kind == "c")
        method = "classical" if is_scalar else "aggregation"
    kind = Kind(method, is_symmetric, inexact(A.dtype))
    scale = abs(A.diagonal().astype(kind.dtype)).astype(float)
    return kind, block if method == "aggregation" else 1, Grid.of(A, kind, scale)


def _traits(A: Matrix) -> Traits:
    is_full, is_symmetric, is_skewed, block = fetch([*_probed(A), has_hubs(A), block_size(A)])
    if not is_full:
        nonzero_diagonal(A, "AMG")  # which names the row
    return Traits(bool(is_symmetric), bool(is_skewed), int(block))


@traced_for_any_size
def _probed(A: Matrix) -> tuple[Any, Any]:
    """Whether its diagonal is full, and whether it is Hermitian."""
    sizes = abs(A.diagonal().astype(inexact(A.dtype)))
    units = diags(1 / np.sqrt(np.where(sizes == 0, 1, sizes)))
    return sizes.all(), is_hermitian(as_operator(units @ A @ units, "A"))


def completed(kind: Kind, grids: list[Grid], max_coarse: int) -> Hierarchy:
    """Computes what is left to compute, unless it depends on a loop's state."""
    last, inverted, condition = grids[-1], None, sync_in(1.0)
    if last.A.shape[0] <= max_coarse:
        inverted, condition = inverse(plain(last.A), kind, last.scale, last.weights)
    factorized = grids[: len(grids) - (inverted is not None)] if kind.smoother == "ilu" else []
    for grid in factorized:
        grid.factorize(kind, fill=int(grid is grids[0]))
    hierarchy = Hierarchy(kind, grids, inverted, not is_traced(grids[0].A))
    if not hierarchy.is_single:
        return hierarchy

    # Rounding before it is known to be safe saves a sync point.
    large = {
        (at, name): hierarchy.rounded(as_sparse(A).values)
        for at, grid in enumerate(grids)
        for name in ("P", "R", "A")[: 3 if at else 2]
        if (A := getattr(grid, name)) is not None and is_large(A)
    }
    weights = [hierarchy.as_read(grid.weights, grid.A) for grid in grids]
    kept = [*large.values(), *weights, *(grid.weights for grid in grids)]
    kept += [] if inverted is None else [inverted]
    kept += [x for grid in factorized for x in cast(Factors, grid.factors).arrays]
    (is_single,) = fetch([_fits_single(grids[0].scale, condition)], kept)
    for grid in grids:
        grid.scale = None
    if is_single or np.finfo(kind.dtype).bits <= 32:
        for grid, rounded in zip(grids, weights, strict=True):
            grid.weights = rounded
        for (at, name), values in large.items():  # which frees their values in double precision
            A = of_sparse(as_sparse(getattr(grids[at], name)).with_values(values))
            setattr(grids[at], name, A.persist())
    return hierarchy._replace(is_single=bool(is_single))


@traced_for_any_size
def _fits_single(scale: Any, condition: Any) -> Any:
    is_in_range = ((scale > 1 / _SINGLE_RANGE) & (scale < _SINGLE_RANGE)).all()
    return is_in_range & (condition < _MOST_CONDITION_IN_SINGLE)


def is_large(A: Matrix) -> bool:
    """A smaller one repays neither a format nor rounding, and so needs no kernel of its own."""
    return A.nnz >= (_MANY_ON_A_GPU if current_engine().device == "cuda" else _MANY_ENTRIES)


class _Coarsening:
    """Each level takes the best of the methods that does not fill it in.

    Plain aggregation is the last, since it never adds entries.
    """

    def __init__(self, kind: Kind, block: int, B: Any) -> None:
        self._kind, self._block, self._B = kind, block, B
        self._is_classical = kind.method == "classical"

    def grids(self, finest: Grid, max_coarse: int, max_levels: int) -> list[Grid]:
        grids = [finest]
        while len(grids) < max_levels and (fine := grids[-1]).A.shape[0] > max_coarse:
            left = _MOST_COMPLEXITY * finest.A.nnz - sum(grid.A.nnz for grid in grids)
            most = max(min(_MOST_GROWTH * fine.A.nnz, left), _SMALL_ENTRIES)
            coarse = self._classical(fine, most, fine is finest) if self._is_classical else None
            coarse = coarse or self._aggregated(fine, most)
            if not coarse:
                fine.P = fine.R = None
                break
            grids.append(coarse)
        return grids

    def _classical(self, fine: Grid, most: float, is_finest: bool) -> Grid | None:
        is_symmetric = self._kind.is_hermitian
        weighs_rows = is_finest and not is_symmetric
        *slots, count = classical.interpolation(fine.A, is_symmetric, weighs_rows)
        (count,) = fetch([count], [*(x for each in slots for x in each.vectors), fine.weights])
        if _shrinks(fine, count):
            made = [each.matrix(int(count)) for each in dict.fromkeys(slots)]
            del slots
            if (coarse := self._coarser(fine, made[0], made[-1].T)).A.nnz <= most:
                return coarse
        self._is_classical = False
        return None

    def _aggregated(self, fine: Grid, most: float) -> Grid | None:
        A, block = fine.A, self._block
        B = _constants(A.shape[0], block) if self._B is None else self._B
        # Smoothing would join all the aggregates at a hub, and is unstable under convection.
        may_smooth = ~has_hubs(A) & (self._kind.is_hermitian or is_nearly_symmetric(A))
        (may_smooth,) = fetch([may_smooth], [fine.weights])
        if not (found := aggregation.tentative(A, block, B)):
            return None
        T, self._B = found
        self._block = B.shape[1]
        if not _shrinks(fine, T.shape[1]):
            return None
        if may_smooth:
            weights = _PROLONGATOR_DAMPING * fine.weights
            P, R = aggregation.smoothed(A, T, weights, self._kind.is_hermitian)
            is_local = P.nnz <= _MOST_AGGREGATES_A_ROW * B.size
            if is_local and (coarse := self._coarser(fine, P, R)).A.nnz <= most:
                return coarse
        return self._coarser(fine, T, T.H)

    def _coarser(self, fine: Grid, P: Matrix, R: Matrix) -> Grid:
        fine.P, fine.R = P, R.persist()
        return fine.coarser(self._kind)


def _shrinks(fine: Grid, rows: int) -> bool:
    return 0 < rows <= _LEAST_SHRINKING * fine.A.shape[0]


def _constants(rows: int, block: int) -> Any:
    """A column for each of a node's unknowns."""
    return ((arange(rows) % block)[:, None] == np.arange(block)).astype(float)
