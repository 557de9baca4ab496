"""Divides a host array among the ranks, and joins their pieces again."""

from typing import Any

import numpy as np

from gpuflow_workers.contract.ir import Var
from gpuflow_workers.contract.pieces import Piece


def divided(whole: Any, var: Var, ranks: int) -> list[Any]:
    """Each rank's part of a host array, for a variable whose split is contiguous."""
    return [whole[_along(var, run)] for run in var.split.runs()] if var.split else [whole] * ranks


def joined(pieces: list[Piece], var: Var) -> np.ndarray:
    if len(pieces) == 1:
        return pieces[0].values
    whole = np.empty(var.shape, var.dtype)
    for rank, (values, ids) in enumerate(pieces):
        whole[_along(var, var.rows(rank) if ids is None else ids)] = values
    return whole


def _along(var: Var, rows: Any) -> tuple[Any, ...]:
    return (slice(None),) * var.axis + (rows,)
