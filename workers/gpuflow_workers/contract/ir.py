"""The kernel IR: typed variables, and the operations that kernels can run.

An operation is written in index notation. It runs over *labels*, numbered from 0, of which the
first are its result's axes. Each operand says which label each of its own axes follows.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from .splits import Split

Shape = tuple[int, ...]
Axes = tuple[int | None, ...]
"""The label of each axis of an operand, or None for an axis of length 1 that is broadcast."""

REGISTER_WIDTH = 16
"""The most values of one row, or accumulators of one reduction, that a thread keeps at once."""
_LONG_SUM = 64


@dataclass(frozen=True)
class Layout:
    """`axis` is contiguous in memory, and is split over the ranks unless `split` is None."""

    axis: int = 0
    split: Split | None = None


REPLICATED = Layout()
MOST_BLOCKS = 1024
"""No kernel has more blocks."""


@dataclass(frozen=True)
class Partition:
    """How a sparse matrix lies on the ranks, and how many entries each packs and receives."""

    rows: Split
    columns: Split
    packed: Split | None
    """None if the halo is sent from where it lies."""
    halo: Split
    nnz: int


@dataclass(frozen=True)
class Var:
    """An array, a matrix (it has a partition) or a host function (its dtype is object)."""

    id: int
    shape: Shape
    dtype: np.dtype
    layout: Layout | None = None
    partition: Partition | None = None
    per_block: bool = False
    """Marks a scalar that is still one partial result for each block of a kernel; see `Finish`."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_array(self) -> bool:
        return self.partition is None and self.dtype.kind != "O"

    @property
    def is_scalar(self) -> bool:
        return self.is_array and not self.shape and not self.per_block

    @property
    def axis(self) -> int:
        return self.layout.axis if self.layout else 0

    @property
    def split(self) -> Split | None:
        return self.layout.split if self.layout else None

    @property
    def width(self) -> int:
        """How many values lie at each position of the contiguous axis."""
        return prod(extent for axis, extent in enumerate(self.shape) if axis != self.axis)

    def rows(self, rank: int) -> slice:
        """The part of the contiguous axis that a rank holds."""
        if self.split:
            return self.split.rows(rank)
        return slice(0, self.shape[self.axis] if self.shape else 1)

    def nbytes(self, rank: int) -> int:
        rows = slice(0, MOST_BLOCKS) if self.per_block else self.rows(rank)
        return (rows.stop - rows.start) * self.width * self.dtype.itemsize


class Op:
    """The base of all operations, each a frozen dataclass."""


@dataclass(frozen=True)
class Const(Op):
    """A whole number that the compiler needs. The user's scalars are inputs instead."""

    value: int


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, 2 and so on."""


@dataclass(frozen=True)
class Map(Op):
    """A NumPy ufunc by name, "where", or "copy", which also casts, transposes and broadcasts."""

    function: str
    axes: tuple[Axes, ...]


@dataclass(frozen=True)
class Reduce(Op):
    """Folds `function` of the operands with the ufunc `combine`, over labels of extents `over`.

    `function` is "copy", "multiply" or "vdot". Each label in `limits` stops at a scalar, given
    after the operands; the result is zero past a limit.
    """

    combine: str
    function: str
    axes: tuple[Axes, ...]
    over: Shape
    limits: tuple[int, ...] = ()


@dataclass(frozen=True)
class Finish(Op):
    """Combines the partial results that the blocks of an earlier sweep over `split` left."""

    combine: str
    split: Split


@dataclass(frozen=True)
class Take(Op):
    """`np.take(x, index, axis)`, for a scalar or a vector of indices, clipped to the axis.

    `steps` marks an axis that counts a loop's steps. Such an axis is never split.
    """

    axis: int
    steps: bool = False


@dataclass(frozen=True)
class Put(Op):
    """`x`, with `value` at the scalar `index` of an axis. `steps` is as in `Take`."""

    axis: int
    steps: bool = False


@dataclass(frozen=True)
class Product(Op):
    """The sum of parts of a sparse matrix, each times its own vector or (n, k) array.

    "inner" has a rank's own columns and "outer" those of its halo. "pack" selects the entries
    that the other ranks need. Until the exchange pass, the one part is "whole".
    """

    parts: tuple[str, ...] = ("whole",)


@dataclass(frozen=True)
class Shift(Op):
    """`np.roll(x, by, 0)`. Unless `periodic`, the rows that wrap round may hold anything.

    After the exchange pass, a second operand has the `Shadow` if one is needed.
    """

    by: int
    periodic: bool


@dataclass(frozen=True)
class Pick(Op):
    """Permutes a rank's rows by a table of the route of `split`; see `routes.Side`."""

    split: Split
    ordered: bool
    table: str


@dataclass(frozen=True)
class Move(Op):
    """Sends rows between ranks, from the operand's split to the result's."""


@dataclass(frozen=True)
class Shuffle(Op):
    """Sends packed rows along the route of `split`: into its order, or out of it."""

    split: Split
    into: bool


@dataclass(frozen=True)
class Shadow(Op):
    """Brings each rank the rows that a `Shift` moves in from beyond its own."""

    shift: Shift


@dataclass(frozen=True)
class Halo(Op):
    """Brings each rank its halo of a matrix, from the vector or from what was packed of it."""


@dataclass(frozen=True)
class Gather(Op):
    """Stacks every rank's partial result along a new last axis."""


@dataclass(frozen=True)
class Rows:
    """The label that an equation's threads run over, and its split."""

    label: int
    split: Split


@dataclass(frozen=True)
class Equation:
    op: Any
    args: tuple[Var, ...]
    results: tuple[Var, ...]
    rows: Rows | None = None

    @property
    def result(self) -> Var:
        (result,) = self.results
        return result

    @property
    def extents(self) -> Shape:
        """The extent of each label."""
        return self.result.shape + (self.op.over if isinstance(self.op, Reduce) else ())

    @property
    def crosses_rows(self) -> bool:
        """Whether this reduces over the split label, so that threads' results are combined."""
        return self.rows is not None and self.rows.label >= len(self.result.shape)

    @property
    def gathers(self) -> bool:
        """Whether a row of the result needs other rows of the operands."""
        return isinstance(self.op, Product | Shift | Pick)

    @property
    def needs_halo(self) -> bool:
        return isinstance(self.op, Product) and "outer" in self.op.parts

    @property
    def is_tiled(self) -> bool:
        """Whether it has too many accumulators for one pass over the rows, or a varying number."""
        return self.crosses_rows and (self.result.size > REGISTER_WIDTH or bool(self.op.limits))

    @property
    def in_registers(self) -> bool:
        """Whether the result needs memory only if another step reads it."""
        if self.rows is None or self.crosses_rows:
            return self.result.is_scalar
        return not isinstance(self.op, Put) and 0 < self.result.width <= REGISTER_WIDTH

    @property
    def accumulator(self) -> np.dtype:
        """The dtype of a reduction's running total. Long sums are taken in double precision."""
        dtype, op = self.result.dtype, self.op
        long = op.combine == "add" and (self.crosses_rows or prod(op.over) > _LONG_SUM)
        return np.result_type(dtype, np.float64) if long and dtype.kind in "fc" else dtype

    @property
    def is_update(self) -> bool:
        """Whether the result starts as the first operand, so that one buffer can hold both."""
        if isinstance(self.op, Map):
            same = self.op == identity(len(self.result.shape))
            return same and self.args[0].dtype == self.result.dtype
        return isinstance(self.op, Put)

    def operand_axes(self) -> tuple[Axes, ...]:
        """The labels of each argument's axes, with None where an axis follows no label."""
        labels = tuple(range(len(self.result.shape)))
        match self.op:
            case Map(_, axes):
                return axes
            case Reduce(_, _, axes, _, limits):
                return axes + ((),) * len(limits)
            case Take(axis) if self.args[1].shape:
                return (*labels[:axis], None, *labels[axis + 1 :]), (axis,)
            case Take(axis):
                return (*labels[:axis], None, *labels[axis:]), ()
            case Put(axis):
                return labels, (), labels[:axis] + labels[axis + 1 :]
            case Finish():
                return ((),)
            case Product():
                return (0, None), (None, *labels[1:])
            case Shift():
                return (labels,)
        return ()


def identity(ndim: int) -> Map:
    return Map("copy", (tuple(range(ndim)),))
