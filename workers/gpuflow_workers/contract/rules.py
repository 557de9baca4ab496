"""What the compiler, the emitter and the printer offer to an operation's rules."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from .analyses import Analysis, PatternType
from .ir import Axes, Equation, Layout, Op, Rows, Shape, Var
from .splits import Split

ROW = "row"
Index = dict[int, str]
"""The C expression of each label. The split label's is `ROW`, counted from the rank's first."""


class Placer(Protocol):
    ranks: int
    narrow: int
    """The most values in a row of an array that lies column by column."""

    def inferred_split(self, var: Var, axis: int) -> Split | None:
        """The split that suits an axis, or None if it is better whole."""

    def inferred_layout(self, var: Var) -> Layout: ...

    def rows_for(self, equation: Equation, barred: Collection[int] = ()) -> Rows | None:
        """The best label to split, and its split."""

    def coerce(self, var: Var, layout: Layout | None) -> Var:
        """The same values, in this layout."""

    def replicated(self, var: Var) -> Var: ...

    def aligned(self, equation: Equation, rows: Rows | None) -> Var:
        """Emits an equation over these rows, with its operands moved to where it reads them."""

    def emit(
        self, op: Op, args: Sequence[Var], shape: Shape, dtype: DTypeLike, layout: Layout | None
    ) -> Var: ...

    def new(self, shape: Shape, dtype: DTypeLike, layout: Layout | None) -> Var:
        """A variable for `keep` to define."""

    def keep(self, op: Op, args: Sequence[Var], results: Sequence[Var]) -> Sequence[Var]:
        """Emits an equation that is not fused."""

    def resident(self, var: Var) -> int | None:
        """A variable's position among the inputs, if the workers hold it before the run."""

    def pattern(self, var: Var) -> PatternType: ...

    def format_in_use(self, pattern: Var, values: Var) -> str | None:
        """The format that some product of the program has asked for, for this matrix."""


class Writer(Protocol):
    has_peers: bool

    def fill(
        self, equation: Equation, value: Callable[[Index], str], at: Index | None = None
    ) -> None:
        """Sets each element of the result, or only those whose labels are `at` these positions."""

    def element(self, var: Var, at: Sequence[str]) -> str: ...

    def operand(self, var: Var, axes: Axes, index: Index, unlabelled: str = "0") -> str: ...

    def operands(self, equation: Equation, index: Index) -> list[str]: ...

    def id_of(self, position: str) -> str:
        """The user's id for a position along a label."""

    def length(self, var: Var, axis: int) -> str:
        """How much of an axis this rank has."""

    def number(self, value: Any, key: Hashable = None) -> str:
        """Adds an argument to the kernel, which may be `Late`. Uses with one key share it."""

    def extent(self, number: int) -> str:
        """An extent as an argument, which all its uses share."""

    def let(self, value: str, type_: str = "int64") -> str:
        """Names an integer that a later statement may change."""

    def statement(self, text: str) -> None: ...

    def table(self, via: Analysis, name: str) -> str:
        """An array that an analysis has left on the device."""

    def call(self, function: str, dtype: np.dtype, *operands: str) -> str: ...

    def cast(self, value: str, old: np.dtype, new: np.dtype) -> str: ...

    def constant(self, number: complex, dtype: np.dtype) -> str: ...

    def reduced(self, equation: Equation, index: Index) -> str:
        """The fold of a `Reduce` that one thread does alone."""

    def finished(self, equation: Equation, combine: str, split: Split) -> None: ...

    def product(self, equation: Equation) -> None: ...


class Launcher(Protocol):
    """Each method returns the kernels of a standalone operation, in order."""

    def user_kernel(self, equation: Equation) -> list[Any]: ...
    def scatter(self, equation: Equation, combine: str) -> list[Any]: ...
    def sparse_product(self, via: Analysis, equation: Equation) -> list[Any]: ...
    def matmul(self, equation: Equation) -> list[Any]: ...
    def fold_rows(self, equation: Equation) -> list[Any]: ...
    def overwrite(self, equation: Equation, axis: int) -> list[Any]: ...
    def scan(self, equation: Equation, combine: str, axis: int) -> list[Any]: ...
    def factorize(self, equation: Equation) -> list[Any]: ...
    def in_turn(self, equation: Equation) -> list[Any]: ...
    def relax(self, equation: Equation) -> list[Any]: ...
    def refill(self, via: Analysis, values: Var) -> list[Any]: ...


class Namer(Protocol):
    def name(self, var: Var) -> str: ...
    def names(self, variables: Sequence[Var]) -> str: ...
    def input(self, position: int) -> str: ...
    def label(self, label: int) -> str: ...
    def extent(self, number: int) -> int: ...
    def indexed(self, equation: Equation) -> str:
        """The operands, each with its labels."""
