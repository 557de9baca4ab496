"""A matrix from ELLPACK's layout, in which a kernel can write rows of its own making."""

from functools import partial
from typing import Any

from gpuflow_workers.contract.splits import Split

from ..array.sync import computed, persist
from . import recipes
from .constructors import new_matrix
from .matrix import Matrix


class Slots:
    """Rows as equal runs of `columns` and `values`. Zeros are padding, and other columns rise.

    It is `gf.csr` of the triples without their zeros, but needs no sort.
    """

    def __init__(self, rows: int, columns: Any, values: Any) -> None:
        self._rows, self._slots = rows, len(values) // rows
        self.vectors = columns, values
        """A caller that has a sync point anyway saves another by computing these in it."""

    def matrix(self, width: int) -> Matrix:
        shape = self._rows, width
        persist(*self.vectors)
        split = Split(tuple(self._slots * n for n in recipes.stored_split(shape).sizes))
        parents = (computed(vector, split) for vector in self.vectors)
        return new_matrix(partial(recipes.of_slots, shape, self._slots), *parents)
