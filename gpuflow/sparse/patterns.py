"""A sparse pattern as a leaf of the graph, and the patterns that the workers make from it."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpuflow_workers.contract.csr import assembled
from gpuflow_workers.contract.ir import PATTERN
from gpuflow_workers.contract.splits import Relabelled, Split
from gpuflow_workers.jobs import algebra

from ..array.array import Array
from ..array.sync import computed
from ..call_settings import configured_choice
from ..engine.backend import Backend, H
from ..engine.data import PatternData, Resident, Stored
from ..engine.engine import backend_of, current_backend
from ..lazy import cached_property
from ..split import MatrixSplit, of_rows
from ..trace.values import engine_of, entries_of, leaf
from . import recipes


class Pattern:
    """Where a matrix has entries. It also keeps the values that it came with."""

    def __init__(self, stored: Stored, split: MatrixSplit | None = None) -> None:
        relabel = configured_choice("gpuflow.relabel")
        self.stored, self.shape, self.nnz = stored, stored.shape, stored.entries.total
        self.data = PatternData(stored, relabel, None if split is None else _splits(stored, split))
        self.value = leaf(self.data, stored.shape, PATTERN)
        self.stored_values = Array(entries_of(self.value, "data"))
        self.was_transposed = False
        self._transpose: Callable[[], Pattern | None] = lambda: None
        self._unions: dict[tuple[weakref.ref[Pattern], ...], Union] = {}
        self._products: weakref.WeakKeyDictionary[Pattern, Callable[[], Pattern | None]]
        self._products = weakref.WeakKeyDictionary()

    @property
    def backend(self) -> Backend:
        return backend_of(engine_of([self.value]))

    @cached_property
    def coords(self) -> tuple[Array, Array]:
        return Array(entries_of(self.value, "rows")), Array(entries_of(self.value, "indices"))

    def made(self, recipe: Callable[..., H], *args: Any) -> H:
        return self.backend.make(recipe, self.stored, *args)

    def relative(self, stored: Stored, is_transposed: bool = False) -> "Pattern":
        """A pattern that takes our splits if it can, so that vectors need not move between them."""
        pattern, own = Pattern(stored), self.data
        pattern.data.relate(own, is_transposed)
        pattern.data.relabel = own.relabel
        pattern.data.splits = own.splits and (own.splits[::-1] if is_transposed else own.splits)
        return pattern

    def row_split(self) -> Split:
        """The rows' split, after partitioning. Its relabelling is kept while the result is held."""
        backend = self.backend
        split = replace(backend.partition(self.data).rows)
        if order := backend.order_token(split):
            weakref.finalize(split, lambda _held: None, order).atexit = False
        return split

    def relabel_only_if(self, other: "Pattern") -> None:
        """Relabels only if `other`, which has the same locality, gained by it."""
        if self.backend.ranks > 1 and not isinstance(other.row_split().order, Relabelled):
            self.data.relabel = "none"

    def transposed(self) -> "Pattern":
        """The transposed pattern, whose stored values are this one's, transposed."""
        transpose = self._transpose()
        if transpose is None:
            transpose = self.new_transpose()
            self._transpose, transpose._transpose = lambda: transpose, weakref.ref(self)
        return transpose

    def declare_symmetric(self) -> None:
        """Declares the pattern and its stored values symmetric, so that it is its own transpose."""
        self._transpose = weakref.ref(self)

    def new_transpose(self) -> "Pattern":
        return self.relative(self.made(recipes.transposed), is_transposed=True)

    @cached_property
    def transposed_entries(self) -> Array:
        """For each entry of the transpose, its number here."""
        return index_map(self.made(recipes.transposed_entries))

    def known_product(self, right: "Pattern") -> "Pattern | None":
        return self._products.get(right, lambda: None)()

    def remember_product(self, right: "Pattern", product: "Pattern", keeps: bool) -> None:
        """Caches a product's pattern: while both factors live if it `keeps` it, else while used."""
        self._products[right] = (lambda: product) if keeps else weakref.ref(product)

    def places(self, rows: Array, columns: Array) -> Array:
        """The number of the entry at each pair of valid coordinates, or -1 where there is none."""
        even = Split.even(len(rows), self.backend.ranks)
        return index_map(self.made(recipes.located, computed(rows, even), computed(columns, even)))

    def union(self, others: Sequence["Pattern"]) -> "Union":
        """The union with other patterns. It is cached, since a step is traced more than once."""
        self._unions = {key: kept for key, kept in self._unions.items() if all(r() for r in key)}
        if (key := tuple(map(weakref.ref, others))) not in self._unions:
            pattern = self.relative(self.made(recipes.union, *(other.stored for other in others)))
            parts = (pattern.made(recipes.located, part.stored) for part in (self, *others))
            self._unions[key] = pattern, list(map(index_map, parts))
        return self._unions[key]

    def require_same(self, other: "Pattern") -> None:
        backend, both = self.backend, [self.stored, other.stored]
        engine_of([other.value])

        def compare() -> None:
            backend.ask(algebra.require_same_pattern, self.stored.key, other.stored.key)

        if other.stored is not self.stored:
            backend.retry_on_loss(compare, lambda: both)


Union = tuple[Pattern, list[Array]]
"""A union of patterns, and the position in it of each part's entries."""


def index_map(made: Resident) -> Array:
    return Array(leaf(made, made.shape, made.dtype))


def _splits(stored: Stored, split: MatrixSplit) -> tuple[Split, Split]:
    (rows, columns), backend = stored.shape, current_backend()
    by_rows = backend.resolved(of_rows(split), rows)
    if isinstance(split, tuple):
        return by_rows, backend.resolved(split[1], columns)
    return by_rows, by_rows if rows == columns else Split.even(columns, backend.ranks)


def identity(length: int) -> Pattern:
    return Pattern(
        current_backend().make(recipes.generated, partial(_ones, length), (length, length))
    )


def _ones(length: int, start: int, stop: int) -> csr_array:
    count = stop - start
    return assembled(np.ones(count, bool), np.arange(start, stop), np.arange(count + 1), length)
