"""A stored sparse matrix as a leaf of the graph, and what the workers make from its rows."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import dask.config
import numpy as np
from scipy.sparse import csr_array, vstack

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.splits import Split
from gpuflow_workers.jobs import matrices, prepare
from gpuflow_workers.sparse import formats
from gpuflow_workers.sparse.relabel import METHODS

from ..engine.backend import Backend, H
from ..engine.data import MatrixData, Placement, Resident, Stored
from ..engine.engine import backend_of, current_backend
from ..split import MatrixSplit, of_rows
from ..trace.values import Value, engine_of, leaf
from . import recipes
from .sources import canonical_csr


def placed(
    stored: Stored, split: MatrixSplit | None = None, format: str | None = None
) -> MatrixData:
    format = format or formats.checked(dask.config.get("gpuflow.format", None) or "auto")
    relabel = dask.config.get("gpuflow.relabel", "auto") or "none"
    if relabel not in METHODS:
        raise InputError(f"gpuflow.relabel must be one of {', '.join(METHODS)}, not {relabel!r}")
    if split is None:
        return MatrixData(stored, Placement(relabel), format)
    (rows, columns), backend = stored.shape, current_backend()
    by_rows = backend.resolved(of_rows(split), rows)
    if isinstance(split, tuple):
        splits = by_rows, backend.resolved(split[1], columns)
    else:
        splits = by_rows, by_rows if rows == columns else Split.even(columns, backend.ranks)
    return MatrixData(stored, Placement(relabel, splits), format, binding=True)


def row_positions(split: Split) -> np.ndarray:
    """Where each row lies, counting through the ranks in turn."""
    if not split.order:
        return np.arange(split.total)
    return np.concatenate(current_backend().ask(prepare.positions, split))


class Sparse:
    def __init__(self, data: MatrixData, keeps_order: bool = True) -> None:
        self.data = data
        self.keeps_order = keeps_order
        """Whether its source held the values as it does: by row, and then by column."""
        self._vectors: weakref.WeakValueDictionary[Any, Value] = weakref.WeakValueDictionary()
        """Its diagonal and its sums while they are in use, as by an earlier trace of a step."""
        self.stored = data.stored
        self.value = leaf(data, data.stored.shape, data.stored.dtype)
        self._transpose: Callable[[], Sparse | None] = lambda: None

    @property
    def _backend(self) -> Backend:
        return backend_of(engine_of([self.value]))

    def _relative(self, stored: Stored, flip: bool = False, format: str | None = None) -> "Sparse":
        """It shares our splits, so that vectors pass between the two as they lie."""
        data = self.data
        binding = not flip and (data.binding or data.prepared is not None)
        format = format or data.format
        relative = MatrixData(stored, data.placement, format, data.flipped != flip, binding)
        return Sparse(relative, self.keeps_order and not flip)

    def reformatted(self, format: str) -> "Sparse":
        engine_of([self.value])
        return self if format == self.data.format else self._relative(self.stored, format=format)

    def resplit(self, split: MatrixSplit) -> "Sparse":
        engine_of([self.value])
        return Sparse(placed(self.stored, split, self.data.format), self.keeps_order)

    def row_split(self) -> Split:
        """It prepares the matrix. The workers keep a relabelling while the result is held."""
        backend = self._backend
        split = replace(backend.partition(self.data).rows)
        if order := backend.order_token(split):
            weakref.finalize(split, lambda _held: None, order).atexit = False
        return split

    def follow(self, other: "Sparse") -> None:
        """Asks for the splits of another matrix of this shape, if ours are still open."""
        if not self.data.placement.splits:
            self.data.placement, self.data.flipped = other.data.placement, other.data.flipped

    def transposed(self) -> "Sparse":
        transpose = self._transpose()
        if transpose is None:
            transpose = self._relative(self._made(recipes.transposed), flip=True)
            self._transpose, transpose._transpose = lambda: transpose, weakref.ref(self)
        return transpose

    def conjugated(self) -> "Sparse":
        return self._conjugate if self.stored.dtype.kind == "c" else self

    @cached_property
    def _conjugate(self) -> "Sparse":
        return self.mapped(np.conj)

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Sparse":
        """With a function of each stored value in its place. The workers call it on their own."""
        return self._relative(self._made(recipes.mapped, function))

    def with_values(self, values: Any) -> "Sparse":
        return self._relative(self._made(recipes.revalued, values))

    def with_values_of(self, other: "Sparse") -> "Sparse":
        engine_of([other.value])
        return self._relative(self._made(recipes.revalued_as, other.stored))

    def inverse_blocks(self, size: int, dtype: np.dtype) -> "Sparse":
        """The inverses of the diagonal blocks of `size` rows."""
        return self._relative(self._made(recipes.inverse_blocks, size, dtype))

    def diagonal(self) -> Value:
        return self._vector(recipes.diagonal)

    def row_sums(self, dtype: np.dtype) -> Value:
        return self._vector(recipes.row_sums, dtype)

    def column_sums(self, dtype: np.dtype) -> Value:
        return self._vector(recipes.column_sums, dtype)

    def _vector(self, recipe: Callable[..., Resident], *args: Any) -> Value:
        if (value := self._vectors.get((recipe, *args))) is None:
            vector = self._made(recipe, *args)
            value = self._vectors[recipe, *args] = leaf(vector, vector.shape, vector.dtype)
        return value

    def _made(self, recipe: Callable[..., H], *args: Any) -> H:
        return self._backend.make(recipe, self.stored, *args)

    def smallest(self) -> tuple[Any, int] | None:
        """The least entry, and its row."""
        by_rank = self._backend.ask_about(self.stored, matrices.smallest)
        return min(filter(None, by_rank), default=None)

    def to_scipy(self) -> csr_array:
        blocks = backend_of(self.value.engine).ask_about(self.stored, matrices.fetch)
        return vstack(blocks, "csr") if len(blocks) > 1 else blocks[0].copy()


def stored_copy(source: Any) -> Sparse:
    """Of a SciPy or CuPy matrix."""
    return Sparse(placed(current_backend().make(recipes.whole, canonical_csr(source, None))))
