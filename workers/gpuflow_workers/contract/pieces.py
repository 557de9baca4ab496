"""What a rank sends the client of its arrays: results, taps and checkpoints."""

from typing import Any, NamedTuple

import numpy as np

from .errors import Error
from .ir import Var


class Piece(NamedTuple):
    """A rank's part of an array, with the ids of its rows if their split has an order."""

    values: np.ndarray
    ids: np.ndarray | None


class FeedEnded(Error):
    """The client knows why."""

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.port = port


def flatten(array: Any, var: Var) -> Any:
    """An array in the order of the variable's memory."""
    return (array.transpose(_memory_order(var)) if var.axis else array).ravel("F")


def unflatten(flat: Any, var: Var, rank: int) -> Any:
    if len(var.shape) < 2:
        return flat if var.shape else flat.reshape(())
    order, rows = _memory_order(var), var.rows(rank)
    array = flat.reshape([rows.stop - rows.start, *(var.shape[a] for a in order[1:])], order="F")
    return array.transpose([order.index(axis) for axis in range(len(order))])


def _memory_order(var: Var) -> list[int]:
    return [var.axis, *(axis for axis in range(len(var.shape)) if axis != var.axis)]
