"""A pattern with a vector of values, which is an array like any other."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array, vstack

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Op
from gpuflow_workers.contract.ops.products import (
    ARITHMETIC,
    PLAIN_CSR,
    UNFORMATTED,
    Diagonal,
    Product,
    RowReduce,
    Semiring,
)
from gpuflow_workers.jobs import matrices

from ..array import indexing, updates
from ..array.array import Array, as_value
from ..array.sync import computed, known
from ..call_settings import configured_choice
from ..engine.data import Stored
from ..engine.engine import backend_of
from ..lazy import cached_property
from ..lines import user_line
from ..trace import build
from ..trace.tracing import current_trace, forbid_traced
from . import recipes
from .patterns import Pattern

_REPAYS_A_FORMAT = 8
"""Outside a loop, a matrix gets a format after this many products."""
_QUICK_TO_SORT = 1 << 20
_MANY_ENTRIES = 1 << 24
"""With more entries, row sums and diagonals run first, so that a solver can have their memory."""


class Sparse:
    def __init__(
        self,
        pattern: Pattern,
        values: Array | None = None,
        format: str | None = None,
        keeps_order: bool = True,
    ) -> None:
        self.pattern = pattern
        self.values = pattern.stored_values if values is None else values
        self.format = format or configured_choice("gpuflow.format")
        self.keeps_order = keeps_order
        """Whether its source held the values as it does: by row, and then by column."""
        self.drops_zeros = False
        """Whether its zeros are to be dropped, which is put off until the entries are asked for."""
        self._products = 0

    @property
    def is_stored(self) -> bool:
        return self.values is self.pattern.stored_values

    @property
    def is_traced(self) -> bool:
        return bool(as_value(self.values).trace)

    def dropping_zeros(self) -> "Sparse":
        """The matrix without its zeros. Traced zeros stay, since a loop cannot change a pattern."""
        result = self.with_values(self.values)
        result.drops_zeros = not self.is_traced
        return result

    @property
    def pruned(self) -> "Sparse":
        """The matrix with any zeros that are to be dropped now gone."""
        return self._without_zeros if self.drops_zeros else self

    @cached_property
    def _without_zeros(self) -> "Sparse":
        has_none = all(known((self.values != 0).all()) or ())
        return self.with_values(self.values) if has_none else self.stored(drops_zeros=True)

    def with_values(self, values: Array) -> "Sparse":
        return Sparse(self.pattern, values, self.format, self.keeps_order)

    def times(self, x: Array, semiring: Semiring = ARITHMETIC) -> Array:
        """The product with `x`, which must have the result's dtype."""
        values, format = as_value(self.values), self._format_for_next_product()
        if format == "cusparse" and semiring != ARITHMETIC:
            format = "auto"
        elif format == "cusparse" and values.trace:  # it would keep a stale copy in x's dtype
            values = build.cast(values, x.dtype)
        values.goes_first |= format not in UNFORMATTED and not values.trace
        args, shape = (
            [self.pattern.value, values, as_value(x)],
            self.pattern.shape[:1] + x.shape[1:],
        )
        return Array(build.node(Product(format, semiring), args, shape, x.dtype))

    def _format_for_next_product(self) -> str:
        """Builds no format until one pays: in a loop over fixed values, or after a few products."""
        values = as_value(self.values)
        if self.format != "auto" or values.goes_first or values.trace is not current_trace():
            return self.format
        self._products += 1
        return self.format if self._products > _REPAYS_A_FORMAT else PLAIN_CSR

    def _for_each_row(self, op: Op, dtype: np.dtype) -> Array:
        args = [self.pattern.value, as_value(self.values)]
        result = build.node(op, args, self.pattern.shape[:1], dtype)
        result.goes_first = self.pattern.nnz > _MANY_ENTRIES and not result.trace
        return Array(result)

    def diagonal(self) -> Array:
        return self._for_each_row(Diagonal(), self.values.dtype)[: min(self.pattern.shape)]

    def sums(self, axis: int, dtype: np.dtype) -> Array:
        """The sums along an axis. Single-precision values are summed in double."""
        wide = np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype
        sums = self.folded("add", self.values, axis, wide)
        return (sums if axis or wide.kind == "b" else sums + 0).astype(
            dtype
        )  # an empty column has -0.0

    def transposed(self) -> "Sparse":
        """The transpose. A large pattern gets an index map, which takes a sort, only on reuse."""
        own, pattern = self, self.pattern
        if pattern.nnz > _QUICK_TO_SORT and not (pattern.was_transposed or self.is_traced):
            own, pattern.was_transposed = self.stored(), True
        values = None if own.is_stored else picked(own.values, pattern.transposed_entries)
        result = Sparse(own.pattern.transposed(), values, self.format, keeps_order=False)
        return result.dropping_zeros() if self.drops_zeros else result

    def rearranged(self, recipe: Callable[..., Stored], *args: Any) -> "Sparse":
        """Applies a recipe that picks among the stored entries. Traced values follow lazily."""
        pattern, numbers = self.pattern, None
        if self.is_traced:
            numbers = Pattern(pattern.made(recipes.numbered))
        made = (numbers or self.stored().pattern).made(recipe, *args)
        result = pattern.relative(made) if made.shape == pattern.shape else Pattern(made)
        values = picked(self.values, result.stored_values) if numbers else None
        return Sparse(result, values, self.format, keeps_order=False)

    def filtered(self, keep: Array) -> "Sparse":
        """The entries for which a constant mask is true."""
        return self.rearranged(recipes.filtered, computed(keep, self.pattern.stored.entries))

    def at(self, places: Array) -> Array:
        """The values of the entries with these numbers, and zero for -1."""
        zero = self.values.dtype.type(0)
        found: Any = np.where(places < 0, zero, picked(self.values, places))
        return found

    def folded(self, combine: str, values: Array, axis: int, dtype: np.dtype) -> Array:
        """Folds an array over the entries along an axis.

        An empty row or column gets the identity.
        """
        if axis:
            return self.with_values(values)._for_each_row(RowReduce(combine), dtype)
        length = self.pattern.shape[1]
        if not self.pattern.nnz:
            return Array(build.full((length,), Semiring(combine, "first").identity(dtype), dtype))
        columns = as_value(self.pattern.coords[1])
        return Array(updates.segment_reduce(as_value(values, dtype), columns, length, combine))

    def stored(self, drops_zeros: bool = False) -> "Sparse":
        """The matrix with its values computed now, and stored with a pattern of its own."""
        if self.is_stored and not drops_zeros:
            return self
        pattern = self.pattern
        made = pattern.made(
            recipes.with_values, computed(self.values, pattern.stored.entries), drops_zeros
        )
        return Sparse(pattern.relative(made), None, self.format, self.keeps_order)

    def inverse_blocks(self, size: int, dtype: np.dtype) -> "Sparse":
        """The inverses of the diagonal blocks of `size` rows."""
        made = self.stored().pattern.made(recipes.inverse_blocks, size, dtype)
        return Sparse(self.pattern.relative(made), None, self.format)

    def to_scipy(self) -> csr_array:
        forbid_traced([as_value(self.values)])
        pattern = self.pattern
        blocks = backend_of(pattern.value.engine).ask_about(pattern.stored, matrices.fetch)
        matrix = vstack(blocks, "csr") if len(blocks) > 1 else blocks[0].copy()
        if not self.is_stored:
            matrix.data = (known(self.values) or [])[0]
        return matrix


def picked(x: Array, ids: Array) -> Array:
    """`x[ids]`, for ids that are known to be inside."""
    return Array(indexing.take(as_value(x), as_value(ids), 0))


def finite(values: Array) -> Array:
    """Checks that values are finite, which they must be since formats multiply padding by zero."""
    if values.dtype.kind not in "fc":
        return values
    value: Any = as_value(values)
    error = InputError(
        f"{user_line()}: the matrix would have a NaN or an infinity among its values"
    )
    return Array(build.check(as_value(np.isfinite(values)), value, error, bool(value.trace)))
