"""The IR: typed variables, equations, and the rules that every operation has.

An operation is written in index notation. It runs over *labels*, numbered from 0, of which the
first are its result's axes. Each operand says which label each of its own axes follows.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from .generic import Extent, Resize
from .splits import Split

if TYPE_CHECKING:
    from .analyses import Analysis
    from .rules import Index, Launcher, Namer, Placer, Writer

Shape = tuple[int, ...]
Axes = tuple[int | None, ...]
"""The label of each axis of an operand, or None for one that follows no label."""

REGISTER_WIDTH = 16
"""The most values of one row, or accumulators of one reduction, that a thread keeps at once."""
MOST_BLOCKS = 1024
"""The most blocks that a kernel has."""
PATTERN = np.dtype("V1")
"""The dtype of a sparse pattern: where a matrix has entries, without their values."""
_LONG_SUM = 64
_SHORT_LINE = 512


class Layout(NamedTuple):
    """How an array is stored. `axis` is split over the ranks, unless `split` is None.

    A `row_major` array is in C order. In any other, `axis` is contiguous, and the other axes follow
    it in their order.
    """

    axis: int = 0
    split: Split | None = None
    row_major: bool = False


REPLICATED = Layout()


# Variables and equations are never changed, but frozen dataclasses would be slow to make.
@dataclass(slots=True)
class Var:
    """An array, a pattern, or a host function, whose dtype is object."""

    id: int
    shape: Shape
    dtype: np.dtype
    layout: Layout | None = None
    per_block: bool = False
    """Marks a scalar that is still one partial result for each block of a kernel; see `Finish`."""

    def __hash__(self) -> int:
        return hash((self.id, self.shape))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_array(self) -> bool:
        return self.dtype.kind not in "OV"

    @property
    def is_pattern(self) -> bool:
        return self.dtype.kind == "V"

    @property
    def is_scalar(self) -> bool:
        return not self.shape and not self.per_block and self.is_array

    @property
    def axis(self) -> int:
        return self.layout.axis if self.layout else 0

    @property
    def split(self) -> Split | None:
        return self.layout.split if self.layout else None

    @property
    def row_major(self) -> bool:
        return bool(self.layout and self.layout.row_major)

    @property
    def memory_order(self) -> list[int]:
        """The axes, from the contiguous one to the one with the longest stride."""
        axes = range(len(self.shape))
        return list(axes[::-1]) if self.row_major else sorted(axes, key=self.axis.__ne__)

    @property
    def is_wide(self) -> bool:
        """Whether a row is too long for one thread's registers."""
        return self.is_array and self.width > REGISTER_WIDTH

    @property
    def width(self) -> int:
        """The number of values in a row, which is one position along the layout's axis."""
        if len(self.shape) < 2:
            return 1
        return prod(extent for axis, extent in enumerate(self.shape) if axis != self.axis)

    def laid_out(self, layout: Layout | None) -> "Var":
        return Var(self.id, self.shape, self.dtype, layout) if self.is_array else self

    def resized(self, resize: Resize) -> "Var":
        layout = self.layout and Layout(
            self.axis, self.split and resize.split(self.split), self.layout.row_major
        )
        return Var(self.id, tuple(map(resize.extent, self.shape)), self.dtype, layout)

    def rows(self, rank: int) -> slice:
        """The part of the layout's axis that a rank holds."""
        if self.split:
            return self.split.rows(rank)
        assert Extent not in map(type, self.shape), "it has not been given its sizes"
        return slice(0, self.shape[self.axis] if self.shape else 1)

    def nbytes(self, rank: int) -> int:
        rows = slice(0, MOST_BLOCKS) if self.per_block else self.rows(rank)
        return (rows.stop - rows.start) * self.width * self.dtype.itemsize


class Rows(NamedTuple):
    """The label that an equation's threads run over, and its split."""

    label: int
    split: Split


class Lines(NamedTuple):
    """The shape of a sweep whose threads share each *line*, which is the last axis."""

    shape: Shape
    labels: Axes
    """The equation's label for each axis. A function of whole lines has none for the last."""

    def along(self, var: Var, axes: Iterable[int | None]) -> tuple[int | None, ...]:
        """The sweep's axis that each axis of an array follows: -1 for none, None if broadcast."""
        found = {label: axis for axis, label in enumerate(self.labels) if label is not None}
        pairs = zip(var.shape, axes, strict=True)
        return tuple(None if n == 1 else -1 if a is None else found.get(a, -1) for n, a in pairs)


def is_short_line(shape: Shape, axis: int) -> bool:
    """Whether a team holds a whole line of such an array, which is split along `axis`."""
    return axis < len(shape) - 1 and shape[-1] <= _SHORT_LINE


class Kind(Enum):
    """What runs an operation."""

    FUSED = auto()
    """A kernel that it shares with other operations, written from its `element`."""
    STANDALONE = auto()
    """Kernels of its own."""
    TRANSFER = auto()
    HOST = auto()
    LOOP = auto()


Axis = tuple[Var, int]
Pin = Split | Literal["whole"]


class Op:
    """The base of all operations, each a frozen dataclass with its own rules.

    The defaults are those of an operation with one result that follows its `operand_axes`.
    """

    kind: ClassVar[Kind] = Kind.FUSED
    is_traced: ClassVar[bool] = True
    """Whether it may appear in a program before placement."""
    is_placed: ClassVar[bool] = True
    """Whether it may appear after placement."""
    is_in_place: ClassVar[bool] = False
    """Whether it changes a few cells of its first operand, in memory."""
    has_effect: ClassVar[bool] = False
    """Whether it must run exactly once, and in order with other effects."""
    has_loops: ClassVar[bool] = False
    runs_after_end: ClassVar[bool] = False
    """Whether it may still run in the iterations of a replayed run that follow its loop's end."""

    # Shape

    @property
    def summed(self) -> Shape:
        """The extents of the labels that follow the result's."""
        return ()

    @property
    def limited(self) -> tuple[int, ...]:
        """The labels that stop at a traced number."""
        return ()

    def operand_axes(self, equation: "Equation") -> tuple[Axes, ...]:
        raise NotImplementedError

    def faults(self, equation: "Equation") -> Iterator[str]:
        """What is wrong with an equation's types, for the checker."""
        extents, rows, all_axes = equation.extents, equation.rows, self.operand_axes(equation)
        if len(all_axes) != len(equation.args):
            yield "it has the wrong number of operands"
        for var, axes in zip(equation.args, all_axes, strict=False):
            pairs = zip(axes, var.shape, strict=False)
            if len(axes) != len(var.shape):
                yield "an operand has the wrong number of axes"
            elif any(label is not None and extents[label] != n for label, n in pairs):
                yield "an operand's extent is not its label's"
            elif equation.result.layout and var.split:
                is_aligned = rows == (axes[var.axis], var.split)
                if not is_aligned and not (rows and self.gathers(equation)):
                    yield "an operand is not split as the equation is"

    def resized(self, resize: Resize) -> Self:
        """The operation with `resize` applied to every size that it holds."""
        return self

    # Interpretation

    def interpret(self, equation: "Equation", args: list[Any]) -> Any:
        """Computes the result with NumPy, or a list of results unless the kind is `FUSED`."""
        raise NotImplementedError

    # Split

    def pins(self, equation: "Equation") -> Iterable[tuple[Axis, Pin]]:
        """The axes that it needs in a certain split, or whole."""
        return ()

    def multiplied(self, equation: "Equation") -> Iterable[Var]:
        """The patterns that it needs partitioned, with their halos."""
        return ()

    def bound(self, equation: "Equation") -> Iterable[Sequence[Axis]]:
        """The groups of axes that it needs in one split."""
        return ()

    def aligned(self, equation: "Equation") -> Iterable[Sequence[Axis]]:
        """The groups of axes that it would like in one split."""
        result, by_label = equation.result, defaultdict(list)
        for axis in range(len(result.shape)):
            by_label[axis].append((result, axis))
        for var, axes in zip(equation.args, self.operand_axes(equation), strict=True):
            for axis, label in enumerate(axes):
                if label is not None:
                    by_label[label].append((var, axis))
        return by_label.values()

    def suggestion(self, equation: "Equation", layout: Layout, ranks: int) -> Layout | None:
        """The layout that suits its result, given that of its first operand."""
        return None

    def place(self, placer: "Placer", equation: "Equation") -> Sequence[Var]:
        """Emits the equations that compute it from placed operands, and returns its results."""
        return [placer.aligned(equation, placer.rows_for(equation))]

    # Code

    @property
    def analysis(self) -> "Analysis | None":
        """What the workers must have derived before it runs."""
        return None

    def gathers(self, equation: "Equation") -> bool:
        """Whether a row of the result needs other rows of the operands."""
        return False

    def updates(self, equation: "Equation") -> int:
        """How many leading results start as the leading operands, and can reuse their buffers."""
        return self.is_in_place

    def element(self, writer: "Writer", equation: "Equation", index: "Index") -> str:
        """The C expression for the result at `index`."""
        raise NotImplementedError

    def write(self, writer: "Writer", equation: "Equation") -> None:
        """Writes all of the result that one thread, or one block, is to make."""
        writer.fill(equation, lambda index: self.element(writer, equation, index))

    # Text

    def word(self, equation: "Equation") -> str:
        """The name that a timeline gives to a step that holds it, or "" if it needs none."""
        return ""

    def share(self, equation: "Equation", var: Var) -> float:
        """The fraction of an operand or of the result that it touches."""
        return 1

    def text(self, namer: "Namer", equation: "Equation") -> str:
        return f"{type(self).__name__.lower()}({namer.names(equation.args)})"


@dataclass(frozen=True)
class AnalysedOp(Op):
    """An operation that placement makes, and that reads what the analysis `via` has derived."""

    via: "Analysis"

    is_traced = False

    @property
    def analysis(self) -> "Analysis":
        return self.via


class StandaloneOp(Op):
    kind = Kind.STANDALONE
    is_one_kernel: ClassVar[bool] = False
    """Whether it can share a launch."""

    def routines(self, launcher: "Launcher", equation: "Equation") -> list[Any]:
        raise NotImplementedError


@dataclass(slots=True)
class Equation:
    op: Op
    args: tuple[Var, ...]
    results: tuple[Var, ...]
    rows: Rows | None = None
    lines: Lines | None = None

    def __hash__(self) -> int:
        return hash((self.op, self.results))

    @property
    def result(self) -> Var:
        (result,) = self.results
        return result

    @property
    def extents(self) -> Shape:
        """The extent of each label."""
        return self.result.shape + self.op.summed

    @property
    def crosses_rows(self) -> bool:
        """Whether this reduces over the split label, so that threads' results are combined."""
        return self.rows is not None and self.rows.label >= len(self.result.shape)

    @property
    def gathers(self) -> bool:
        return self.op.gathers(self)

    @property
    def domain(self) -> Hashable:
        """What its threads run over. Equations of one domain can share a kernel."""
        assert self.rows
        label, split = self.rows
        return (split, self.lines.shape, self.lines.labels.index(label)) if self.lines else split

    @property
    def has_short_lines(self) -> bool:
        assert self.rows and self.lines
        return is_short_line(self.lines.shape, self.lines.labels.index(self.rows.label))

    @property
    def is_for_each_line(self) -> bool:
        """Whether its result has one value for each line."""
        last = self.lines and self.lines.labels[-1]
        is_folded = last is None or last >= len(self.result.shape)
        return bool(self.lines and is_folded and not self.crosses_rows)

    def reads_along(self, var: Var) -> set[tuple[int | None, ...]]:
        """`Lines.along` for each use of `var` as an operand."""
        assert self.lines
        pairs = () if self.gathers else zip(self.args, self.operand_axes(), strict=True)
        return {self.lines.along(var, axes) for arg, axes in pairs if arg == var}

    def can_follow(self, writer: "Equation") -> bool:
        """Whether each thread reads only what it has itself made of `writer`'s result."""
        if not writer.lines:
            return not (self.lines or self.gathers or self.is_tiled)
        if self.domain != writer.domain or (writer.is_for_each_line and not self.has_short_lines):
            return False
        made = writer.result
        return self.reads_along(made) == {writer.lines.along(made, range(len(made.shape)))}

    @property
    def is_update(self) -> bool:
        return bool(self.op.updates(self))

    @property
    def is_tiled(self) -> bool:
        """Whether it has too many accumulators for one pass over the rows, or a varying number."""
        is_many = self.crosses_rows and (self.result.size > REGISTER_WIDTH or bool(self.op.limited))
        return is_many and not self.lines

    @property
    def in_registers(self) -> bool:
        """Whether the result needs memory only if another step reads it."""
        if self.rows is None or self.crosses_rows:
            return self.result.is_scalar
        is_narrow = 0 < self.result.width <= REGISTER_WIDTH
        return bool(self.lines) or (is_narrow and not self.op.is_in_place)

    @property
    def accumulator(self) -> np.dtype:
        """The dtype of a reduction's running total. Long sums are taken in double precision."""
        dtype, is_sum = self.result.dtype, getattr(self.op, "combine", "") in ("add", "multiply")
        is_long = is_sum and (self.crosses_rows or prod(self.op.summed) > _LONG_SUM)
        return np.result_type(dtype, np.float64) if is_long and dtype.kind in "fc" else dtype

    def operand_axes(self) -> tuple[Axes, ...]:
        return self.op.operand_axes(self)


def rows_of(layout: Layout | None) -> Rows | None:
    """The `Rows` of an equation that computes each element of an array on its own rank."""
    return Rows(layout.axis, layout.split) if layout and layout.split else None
