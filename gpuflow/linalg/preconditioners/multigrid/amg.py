"""Algebraic multigrid, which the workers set up and run."""

from math import isqrt
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ops.products import BY_LANES, PLAIN_CSR, QUICK

from ....array.sync import known, sync_in
from ....drivers import drive
from ....engine.engine import current_engine
from ....engine.titles import setting_up
from ....sparse.matrix import Matrix, is_traced, reformatted
from ....trace.tracing import deferred, outside_loops
from ...operators import inexact, matrix_of
from ..jacobi import nonzero_diagonal
from ..setup_checks import require_whole
from .coarsest import Dense
from .cycle import Correction, Cycle, Level, Relaxation, Sweeps, chebyshev_sweeps
from .grids import Grid
from .hierarchy import Hierarchy, Settings, coarsened, completed, is_large
from .imported import imported
from .placement import Placement
from .structure import Traits

_CHOICES = {"method": ("auto", "classical", "aggregation"), "smoother": ("auto", "jacobi", "ilu")}
_MAX_REPLICATED, _MAX_LEVELS = 10_000, 30
_MAX_COARSE, _MAX_COARSE_ON_A_GPU = 500, 2048
"""Inverting so many rows takes about as long as making one more level."""
_ENTRIES_FOR_A_DENSE_ONE = 3
"""A has so many for each of a larger inverse's, which then needs about as much memory as A."""
_MOST_INVERTED = 4096
_CHEAP_LEVEL = 0.65
"""With under this share of A's entries, a level repays twice the sweeps."""
_LONG_ROW = 12
"""With such rows, a copy of A in single precision repays its making."""


class Multigrid(Cycle):
    """One V-cycle from a guess of zero. Its repr is a table of the levels."""

    def __init__(self, hierarchy: Hierarchy, sweeps: int, placement: Placement) -> None:
        kind, grids, inverse, _ = hierarchy
        self._is_inverted = inverse is not None
        self.method, self.smoother = kind.method, kind.smoother
        self.rows = tuple(grid.A.shape[0] for grid in grids)
        self.entries = tuple(grid.A.nnz for grid in grids)
        self._kind, self._sweeps, self._placement = kind, sweeps, placement
        self._transfers = [(grid.P, grid.R, grid.is_coarse) for grid in grids[:-1]]
        self._workers = [placement.workers(rows) for rows in self.rows[1:]]
        self._every = current_engine().workers
        super().__init__(self._cycle(hierarchy), kind)

    @property
    def operator_complexity(self) -> float:
        """The entries of all the levels' matrices, against those of A."""
        return sum(self.entries) / self.entries[0] if self.entries[0] else 1.0

    def with_matrix(self, A: Any) -> "Multigrid":
        """A multigrid for another matrix, with this one's coarsening and interpolation.

        A should be like the first matrix, as in the steps of Newton's method, and must be Hermitian
        if that was. Inside `gf.loop` its values may depend on the state. The first call for a
        pattern also finds the patterns of the products, which later calls reuse.

        >>> A = gf.gallery.poisson2d(8)
        >>> M = gf.linalg.amg(A, max_coarse=40).with_matrix(2 * A)
        >>> gf.linalg.cg(2 * A, np.ones(64), M=M)[1].iterations < 10
        True
        """
        A = matrix_of(A, "AMG")
        if A.shape != self.shape:
            raise InputError(f"the multigrid has shape {self.shape}, but A has {A.shape}")
        if A.dtype.kind == "c" and self._kind.dtype.kind != "c":
            raise InputError("the multigrid is real, but A is complex; give A to gf.linalg.amg")
        with deferred() if is_traced(A) else outside_loops(), setting_up():
            kind = self._kind._replace(dtype=np.result_type(self._kind.dtype, inexact(A.dtype)))
            grids = [Grid.of(A, kind, abs(nonzero_diagonal(A, "AMG")).astype(float))]
            for transfers in self._transfers:
                grids[-1].P, grids[-1].R, grids[-1].is_coarse = transfers
                grids.append(grids[-1].coarser(kind))
            hierarchy = completed(kind, grids, self.rows[-1] if self._is_inverted else 0)
            return Multigrid(hierarchy, self._sweeps, self._placement)

    def _cycle(self, hierarchy: Hierarchy) -> Any:
        (_, grids, inverse, _), place, as_read = hierarchy, self._placement, hierarchy.as_read

        # Classical levels have no hubs, so their kernels need not depend on their longest rows.
        # Their prolongators have rows so short that a GPU would gain nothing from a format.
        is_classical, is_gpu = self.method == "classical", current_engine().device == "cuda"
        plain = BY_LANES if is_classical else PLAIN_CSR
        of_p = PLAIN_CSR if is_classical and is_gpu else QUICK

        def read(A: Matrix, small: str = plain, large: str = QUICK) -> Matrix:
            return _formatted(as_read(A, A), small, large)

        finest, *others = (grid.A for grid in grids)
        has_long_rows = finest.nnz >= _LONG_ROW * finest.shape[0]
        levels = [finest, *map(place.level, others)]
        cycle: Any = None
        for at, (grid, A) in reversed(list(enumerate(zip(grids, levels, strict=True)))):
            if cycle is None and inverse is not None:
                cycle = Dense(place.vector(inverse, A))
                continue
            correction = None
            if cycle is not None:
                R = place.transfer(grid.R, levels[at + 1], A)
                P = place.transfer(grid.P, A, levels[at + 1])
                correction = Correction(read(R), cycle, read(P, PLAIN_CSR, of_p))
            weights = place.vector(as_read(grid.weights, A), A)
            before, after = self._smoothing(grid, weights)
            if at:
                A = read(A)
            elif has_long_rows:
                A = read(A, PLAIN_CSR, "auto")
            cycle = Level(A, before, correction, after)
        return cycle

    def _smoothing(self, grid: Grid, weights: Any) -> tuple[Sweeps, Sweeps]:
        """Before the correction, and after it."""
        count = self._sweeps * (2 if grid.A.nnz < _CHEAP_LEVEL * self.entries[0] else 1)
        if grid.factors is not None:
            return (grid.factors,) * count, (grid.factors,) * count
        if grid.is_coarse is None:
            # Chebyshev's polynomial is small only near the real axis.
            degree = count if self._kind.is_hermitian else 1
            sweeps = chebyshev_sweeps(weights, degree) * (count // degree)
            return sweeps, sweeps[::-1]
        fine, coarse = (Relaxation(2, np.where(grid.is_coarse == c, weights, 0)) for c in (0, 1))
        return (), (fine, fine, coarse) * self._sweeps

    def __repr__(self) -> str:
        notes = [[], *([f"on {n} worker(s)"] * (n < self._every) for n in self._workers)]
        notes[-1].append("inverted" if self._is_inverted else "only smoothed")
        levels = enumerate(zip(self.rows, self.entries, map(", ".join, notes), strict=True))
        return "\n".join(
            [
                f"<gpuflow.linalg.amg {list(self.shape)}: {self.method}, "
                f"operator complexity {self.operator_complexity:.2f}>",
                f"level {'rows':>13} {'entries':>15}",
                *(
                    f"{at:5} {rows:13,} {nnz:15,}  {note}".rstrip()
                    for at, (rows, nnz, note) in levels
                ),
            ]
        )


def amg(
    A: Any,
    *,
    method: str = "auto",
    B: Any = None,
    smoother: str = "auto",
    sweeps: int = 1,
    max_coarse: int | None = None,
    max_replicated: int = _MAX_REPLICATED,
    max_levels: int = _MAX_LEVELS,
    **options: Any,
) -> Multigrid:
    """A symmetric V-cycle of algebraic multigrid, for a solver's `M`. The workers coarsen A.

    `method` says how the levels are made. They do not depend on the number of workers: classical
    levels are the same to the bit, and those of aggregation up to rounding.

    - "classical" is aggressive PMIS coarsening, whose coarse points are three strong couplings
      apart, with multipass interpolation of up to 4 entries a row. It is for real matrices only.
    - "aggregation" forms aggregates around nodes that are three edges apart, and smooths the
      prolongator. The columns of `B` are what A nearly annihilates, such as the rigid motions in
      elasticity. By default they are a constant for each unknown of a node.
    - "auto" takes aggregation if `B` is given, or if A is complex, has 2 to 6 unknowns a node that
      are numbered together, or has hubs, which are rows far longer than the rest. Otherwise it is
      classical.

    A level takes `sweeps` steps of its `smoother` before and after its correction, or twice as many
    if it has under 65% of A's entries.

    - "jacobi" is l1-Jacobi, with Chebyshev's damping if A is Hermitian.
    - "ilu" is `ilu`, with a `fill` of 1 on the finest level and the diagonal raised by 5%, which
      keeps it stable.
    - "auto" takes ILU for a matrix that is far from symmetric and not diagonally dominant, as with
      streamline upwinding.

    A level of up to `max_coarse` rows, at most 4,096, is the last and is inverted. The default is
    500, which on a GPU rises to 2,048 for a large A. The inverse is a pseudo-inverse that acts as
    Jacobi on the null space, so a singular system that has a solution converges. A larger level
    that will not coarsen is only smoothed. A coarse level lies on one worker for each
    `max_replicated` rows, or with 0 on all workers.

    A level that would have over 2.5 times the entries of the one above, or bring the total past 5
    times A's, is made by plain aggregation, which adds no entries. So is a level with hubs, and a
    level of aggregation that is far from symmetric.

    The set-up works in double precision. Large levels are then stored in single precision, unless
    A's condition number seems to be above 1e10 or its diagonal is outside 1e-24 to 1e24. Vectors
    keep their precision. A zero on the diagonal raises `gf.InputError`.

    A may also be a hierarchy that PyAMG built, whose matrices and transfers are then used as they
    are. The levels of PyAMG's `air_solver` get two sweeps on their fine points and one on their
    coarse points, after the correction.

    The result has `method`, `smoother`, the `rows` and `entries` of each level,
    `operator_complexity` and `with_matrix`.

    >>> A = gf.gallery.poisson2d(8)
    >>> x, info = gf.linalg.cg(A, np.ones(64), M=gf.linalg.amg(A, max_coarse=40))
    >>> info.converged and info.iterations < 10
    True
    """
    most = _MAX_COARSE if max_coarse is None else max_coarse
    require_whole(1, sweeps=sweeps, max_coarse=most, max_levels=max_levels)
    require_whole(0, max_replicated=max_replicated)
    if most > _MOST_INVERTED:
        raise InputError(f"its inverse is dense, so max_coarse is at most {_MOST_INVERTED}")
    for (name, choices), given in zip(_CHOICES.items(), (method, smoother), strict=True):
        if not isinstance(given, str) or given not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {given!r}")
    for name in options:
        raise InputError(
            f"AMG has no option {name!r}. For PyAMG's options, build the hierarchy there, as in "
            "gf.linalg.amg(pyamg.smoothed_aggregation_solver(A, ...))"
        )
    with outside_loops(), setting_up():
        if hasattr(A, "levels"):
            if B is not None or method != "auto":
                raise InputError("a hierarchy is coarsened already, so it takes no method or B")
            hierarchy = imported(A.levels[: int(max_levels)], smoother, int(most))
        else:
            A = _constant(matrix_of(A, "AMG"), method)
            settings = Settings(
                method, smoother, int(max_coarse or _max_coarse(A.nnz)), int(max_levels)
            )
            hierarchy = _coarsened(A, _candidates(B, A, method), settings)
        return Multigrid(hierarchy, int(sweeps), Placement(int(max_replicated)))


def of_traits(A: Matrix, traits: Traits | None) -> Multigrid:
    """`amg(A)`, which saves a sync point if the traits are known."""
    with outside_loops(), setting_up():
        settings = Settings("auto", "auto", _max_coarse(A.nnz), _MAX_LEVELS, traits)
        hierarchy = _coarsened(_constant(A, "auto"), None, settings)
        return Multigrid(hierarchy, 1, Placement(_MAX_REPLICATED))


def _max_coarse(entries: int) -> int:
    if current_engine().device != "cuda":
        return _MAX_COARSE
    return min(max(isqrt(entries // _ENTRIES_FOR_A_DENSE_ONE), _MAX_COARSE), _MAX_COARSE_ON_A_GPU)


def _coarsened(A: Matrix, B: Any, settings: Settings) -> Hierarchy:
    hierarchy = drive(coarsened, A, B, settings)
    hierarchy.grids[0].A = A
    return hierarchy


def _constant(A: Matrix, method: str) -> Matrix:
    if is_traced(A):
        raise InputError(
            "AMG is set up once, and A depends on a loop's state: build M before the loop from a "
            "matrix like A, and call M.with_matrix(A) in it"
        )
    if method == "classical" and A.dtype.kind == "c":
        raise InputError('the classical method needs a real matrix; use method="aggregation"')
    return A


def _candidates(B: Any, A: Matrix, method: str) -> Any:
    if B is None:
        return None
    if method == "classical":
        raise InputError("the classical method has no option 'B'; use method=\"aggregation\"")
    B, dtype = sync_in(B), np.result_type(A.dtype, np.float64)
    if B.ndim not in (1, 2) or len(B) != A.shape[0] or not B.size:
        raise InputError(f"B needs {A.shape[0]} rows and a column or more, but has shape {B.shape}")
    is_sound = known(np.isfinite(B).all() & B.any())
    if is_sound is None:
        raise InputError("AMG is set up once, and B depends on a loop's state")
    if not (np.can_cast(B.dtype, dtype, "same_kind") and all(is_sound)):
        raise InputError("B must be finite and not all zero, and real if A is")
    return B.astype(dtype).reshape(len(B), -1)


def _formatted(A: Matrix, small: str, large: str) -> Matrix:
    """With several workers, a format also keeps the values where the level lies."""
    if current_engine().workers > 1:
        return reformatted(A, large if large == "auto" else QUICK)
    return reformatted(A, large if is_large(A) else small)
