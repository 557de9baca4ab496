"""A hierarchy that the user built with PyAMG."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ....array.sync import sync_in
from ....sparse.constructors import csr
from .grids import Grid
from .hierarchy import Hierarchy, completed, surveyed


def imported(levels: Sequence[Any], smoother: str, max_coarse: int) -> Hierarchy:
    """It takes the levels' matrices and transfers, but not their smoothers."""
    if not len(levels):
        raise InputError("the hierarchy has no levels")
    is_classical = hasattr(levels[0], "splitting")
    kind, _, fine = surveyed(csr(levels[0].A), "classical" if is_classical else "aggregation")
    grids = [fine]
    for level, following in pairwise(levels):
        fine.P, fine.R, A = csr(level.P), csr(level.R), csr(following.A)
        shape = fine.A.shape[0], A.shape[0]
        if (fine.P.shape, fine.R.shape[::-1], A.shape[1]) != (shape, shape, shape[1]):
            raise InputError(f"the shapes of level {len(grids) - 1} and the next do not fit")
        if is_classical and (level.R != level.P.conj().T).nnz:
            kind = kind._replace(method="air", is_hermitian=False)
            fine.is_coarse = _by_row(level.splitting, fine)
        grids.append(fine := fine.coarser(kind, A))
    return completed(
        kind._replace(smoother="ilu") if smoother == "ilu" else kind, grids, max_coarse
    )


def _by_row(splitting: Any, grid: Grid) -> Any:
    """PyAMG splits the nodes of a block matrix."""
    return sync_in(np.repeat(np.asarray(splitting, bool), grid.A.shape[0] // len(splitting)))
