"""A stored sparse matrix as a leaf of the graph, and what the workers make from its rows."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import dask.config
import numpy as np
from scipy.sparse import csr_array, vstack

from gpuflow_workers import formats
from gpuflow_workers.blocks.relabel import METHODS
from gpuflow_workers.errors import InputError
from gpuflow_workers.ir import Layout, Shape
from gpuflow_workers.jobs import matrices, prepare
from gpuflow_workers.splits import Split, overlap

from ..engine.backend import Backend
from ..engine.data import MatrixData, Placement, Stored
from ..engine.engine import backend_of, current_backend
from ..split import MatrixSplit, of_rows, resolved
from .values import Value, engine_of, leaf


def placed(
    stored: Stored, split: MatrixSplit | None = None, format: str | None = None
) -> MatrixData:
    format = format or formats.checked(dask.config.get("gpuflow.format", None) or "auto")
    relabel = dask.config.get("gpuflow.relabel", "auto") or "none"
    if relabel not in METHODS:
        raise InputError(f"gpuflow.relabel must be one of {', '.join(METHODS)}, not {relabel!r}")
    if split is None:
        return MatrixData(stored, Placement(relabel), format)
    (rows, columns), ranks = stored.shape, len(stored.home.sizes)
    by_rows = resolved(of_rows(split), rows, ranks)
    if isinstance(split, tuple):
        splits = by_rows, resolved(split[1], columns, ranks)
    else:
        splits = by_rows, by_rows if rows == columns else Split.even(columns, ranks)
    return MatrixData(stored, Placement(relabel, splits), format, binding=True)


def home_split(shape: Shape, split: MatrixSplit | None = None) -> Split:
    """Where a new matrix's rows are stored. Preparing it may move them."""
    ranks = current_backend().ranks
    for length in shape:
        Split.even(length, ranks).require_within_limit()
    if split is None:
        return Split.even(shape[0], ranks)
    return resolved(of_rows(split), shape[0], ranks).natural


def store_whole(matrix: csr_array, split: MatrixSplit | None = None) -> Stored:
    """For a canonical matrix that nothing else will change."""
    home = home_split(matrix.shape, split)
    blocks = [matrix[run] for run in home.runs()] if len(home.sizes) > 1 else [matrix]
    return current_backend().store(matrices.store, home, matrix.shape[1], each=blocks)


def row_positions(split: Split) -> np.ndarray:
    """Where each row lies, counting through the ranks in turn."""
    if not split.order:
        return np.arange(split.total)
    return np.concatenate(current_backend().ask(prepare.positions, split))


class Sparse:
    def __init__(self, data: MatrixData) -> None:
        self.data = data
        self.stored = data.stored
        self.key = data.stored.token.key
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
        return Sparse(MatrixData(stored, data.placement, format, data.flipped != flip, binding))

    def reformatted(self, format: str) -> "Sparse":
        engine_of([self.value])
        return self if format == self.data.format else self._relative(self.stored, format=format)

    def resplit(self, split: MatrixSplit) -> "Sparse":
        engine_of([self.value])
        return Sparse(placed(self.stored, split, self.data.format))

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
            rows, columns = self.stored.shape
            home = self.stored.home if rows == columns else home_split((columns, rows))
            stored = self._backend.store(matrices.transpose, home, rows, self.key)
            transpose = self._relative(stored, flip=True)
            self._transpose, transpose._transpose = lambda: transpose, weakref.ref(self)
        return transpose

    def conjugated(self) -> "Sparse":
        return self._conjugate if self.stored.dtype.kind == "c" else self

    @cached_property
    def _conjugate(self) -> "Sparse":
        return self._revalued(matrices.conjugate, ())

    def with_values(self, each: Iterable[Any]) -> "Sparse":
        return self._revalued(matrices.with_values, each)

    def _revalued(self, job: Callable[..., Any], each: Iterable[Any]) -> "Sparse":
        home, columns = self.stored.home, self.stored.shape[1]
        return self._relative(self._backend.store(job, home, columns, self.key, each=each))

    def inverse_blocks(self, size: int, dtype: np.dtype) -> "Sparse":
        """The inverses of the diagonal blocks of `size` rows. Each is stored on one rank."""
        rows = self.stored.shape[0]
        cuts = [min(-(-bound // size) * size, rows) for bound in self.stored.home.bounds]
        home = Split(tuple(np.diff(cuts).tolist()))
        job = matrices.inverse_blocks
        return self._relative(self._backend.store(job, home, rows, self.key, size, dtype))

    def diagonal(self) -> Value:
        on_it = (overlap(run, slice(0, self.stored.shape[1])) for run in self.stored.home.runs())
        split = Split(tuple(run.stop - run.start for run in on_it))
        return self._vector(matrices.diagonal, split, self.stored.dtype)

    def row_sums(self, dtype: np.dtype) -> Value:
        return self._vector(matrices.row_sums, self.stored.home, dtype, dtype)

    def column_sums(self, dtype: np.dtype) -> Value:
        split = home_split(self.stored.shape[::-1])
        return self._vector(matrices.column_sums, split, dtype, dtype, split)

    def _vector(self, job: Callable[..., Any], split: Split, dtype: np.dtype, *args: Any) -> Value:
        token = self._backend.token(Layout(0, split))
        self._backend.ask(job, token.key, self.key, *args)
        return leaf(token, (split.total,), dtype, token.layout)

    def smallest(self) -> tuple[Any, int] | None:
        """The least entry, and its row."""
        return min(filter(None, self._backend.ask(matrices.smallest, self.key)), default=None)

    def to_scipy(self) -> csr_array:
        blocks = backend_of(self.value.engine).ask(matrices.fetch, self.key)
        return vstack(blocks, "csr") if len(blocks) > 1 else blocks[0].copy()
