"""Algebraic multigrid: PyAMG coarsens on the client, and the V-cycle runs on the workers."""

from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ....array.array import Array
from ....array.hosts import snapshot
from ....trace.tracing import outside_loops
from ...operators import Operator, inexact
from ...trace_cache import KeepsTraces
from ..jacobi import zero_diagonal
from ..setup_checks import constant_matrix, require_whole
from .cycle import Composed
from .hierarchy import HostLevel, chosen_method, coarsened, is_hermitian
from .layout import Space
from .levels import LevelMaker

_MOST_INVERTED = 4096


class Multigrid(Operator, KeepsTraces):
    """One V-cycle from a guess of zero. Its repr is a table of the levels."""

    def __init__(
        self, cycle: Any, maker: LevelMaker, method: str, grids: list[HostLevel], notes: list[str]
    ) -> None:
        KeepsTraces.__init__(self)
        forward, hermitian = cycle.__matmul__, maker.hermitian
        adjoint = forward if hermitian else lambda r: cycle.H @ r
        super().__init__(
            maker.A.shape, forward, adjoint, blocks=True, dtype=maker.dtype, name="amg"
        )
        self.method = method
        self.rows = tuple(grid.A.shape[0] for grid in grids)
        self.entries = tuple(int(grid.A.nnz) for grid in grids)
        self._notes = notes

    @property
    def operator_complexity(self) -> float:
        """The entries of all the levels' matrices, against those of A."""
        return sum(self.entries) / self.entries[0] if self.entries[0] else 1.0

    def __repr__(self) -> str:
        levels = enumerate(zip(self.rows, self.entries, self._notes, strict=True))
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
    sweeps: int = 1,
    max_coarse: int = 500,
    max_replicated: int = 10_000,
    **options: Any,
) -> Multigrid:
    """A symmetric V-cycle, for a solver's `M`. The whole of A is brought to this process, once.

    `method` is "classical" (Ruge and Stüben, 1987) or "aggregation" (Vaněk, Mandel and Brezina,
    1996), for which the columns of `B` are what A nearly annihilates. By default it is classical
    for a matrix like an M-matrix with short rows. Other `options` of the coarsening are PyAMG's.

    Each level takes `sweeps` steps of Chebyshev's iteration before and after its correction. One
    of up to `max_coarse` rows is inverted, and every worker has all of those of up to
    `max_replicated`.

    >>> A = gf.gallery.poisson2d(8)
    >>> x, info = gf.linalg.cg(A, np.ones(64), M=gf.linalg.amg(A, max_coarse=40))
    >>> info.converged and info.iterations < 10
    True
    """
    require_whole(1, sweeps=sweeps, max_coarse=max_coarse, max_levels=options.get("max_levels", 1))
    require_whole(0, max_replicated=max_replicated)
    if max_coarse > _MOST_INVERTED:
        raise InputError(f"its inverse is dense, so max_coarse is at most {_MOST_INVERTED}")
    A = constant_matrix(A, "AMG")
    with outside_loops():
        dtype = inexact(A.dtype)
        host = A.to_scipy().astype(np.result_type(dtype, np.float64), copy=False)
        host.eliminate_zeros()
        if len(zeros := np.flatnonzero(host.diagonal() == 0)):
            raise zero_diagonal("AMG", int(zeros[0]))
        if B is not None:
            options["B"] = _candidates(B, host)
        method = chosen_method(host, method, options)
        hermitian = is_hermitian(host, float(np.finfo(dtype).eps))
        grids = coarsened(host, method, hermitian, int(max_coarse), options)
        maker = LevelMaker(grids[0], A, dtype, hermitian, int(sweeps))
        cycle, notes = _cycle(grids, maker, max_coarse, max_replicated)
    return Multigrid(cycle, maker, method, grids, notes)


def _cycle(
    grids: list[HostLevel], maker: LevelMaker, max_coarse: int, max_replicated: int
) -> tuple[Any, list[str]]:
    """With a note on each level."""
    spaces = [Space.of_matrix(maker.A)]
    ranks = len(spaces[0].runs.sizes)
    for grid in grids[:-1]:
        rows = grid.P.shape[1]
        small = ranks > 1 and rows <= max_replicated
        spaces.append(Space.replicated(rows, ranks) if small else spaces[-1].coarser(grid.P))

    inverted = grids[-1].A.shape[0] <= max_coarse
    cycle: Any = (maker.inverse if inverted else maker.smoother)(grids[-1], spaces[-1])
    for grid, fine, coarse in reversed(list(zip(grids, spaces, spaces[1:], strict=False))):
        entry = coarse
        if coarse.is_replicated and not fine.is_replicated:
            # Each rank restricts its own part, and one all-gather makes the copies.
            entry = fine.coarser(grid.P)
            cycle = Composed(cycle, coarse.copying(entry, maker.dtype))
        cycle = maker.level(grid, fine, cycle, entry, coarse)

    notes = [["replicated"] * space.is_replicated for space in spaces]
    notes[-1].append("inverted" if inverted else "only smoothed")
    return cycle, list(map(", ".join, notes))


def _candidates(B: Any, A: Any) -> np.ndarray:
    B = np.asarray(B) if isinstance(B, Array) else snapshot(B)
    if B.ndim not in (1, 2) or len(B) != A.shape[0] or not B.size:
        raise InputError(f"B needs {A.shape[0]} rows and a column or more, but has shape {B.shape}")
    if not np.can_cast(B.dtype, A.dtype, "same_kind") or not (np.isfinite(B).all() and B.any()):
        raise InputError("B must be finite and not all zero, and real if A is")
    return B.astype(A.dtype).reshape(len(B), -1)
