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
    """A loop wanted an item from a feed that has ended. The client knows why it did."""

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.port = port


def flatten(array: Any, var: Var) -> Any:
    """Flattens an array in the order of the variable's memory."""
    return (array.transpose(var.memory_order) if len(var.shape) > 1 else array).ravel("F")


def unflatten(flat: Any, var: Var, rank: int) -> Any:
    if len(var.shape) < 2:
        return flat if var.shape else flat.reshape(())
    order, rows = var.memory_order, var.rows(rank)
    shape = [rows.stop - rows.start if axis == var.axis else var.shape[axis] for axis in order]
    return flat.reshape(shape, order="F").transpose(list(map(order.index, range(len(order)))))
