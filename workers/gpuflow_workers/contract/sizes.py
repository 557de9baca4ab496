"""The true sizes of one run of a plan, and the numbers that must wait for them."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .generic import Extent, SplitName
from .ir import Layout, Var
from .splits import Relabelled, Split

_SOME_ORDER = Relabelled("", "")


@dataclass(frozen=True)
class Sizes:
    numbers: tuple[int, ...]
    splits: tuple[Split, ...]
    ranks: int
    rank: int = 0
    analysed: Mapping[Any, Any] = field(default_factory=dict, compare=False)
    """On a worker, the result of each of the plan's analyses."""
    _known: dict[Split, Split] = field(default_factory=dict, compare=False, repr=False)

    def on_rank(self, rank: int, analysed: Mapping[Any, Any]) -> "Sizes":
        known = {} if analysed else self._known
        return Sizes(self.numbers, self.splits, self.ranks, rank, analysed, known)

    def extent(self, number: int) -> int:
        if type(number) is not Extent:
            return number
        value = number.coefficient
        for factor in number.factors:
            value *= self.numbers[factor]
        return value

    def split(self, split: Split) -> Split:
        if type(split) is not SplitName:
            return split
        if (known := self._known.get(split)) is None:
            known = self._known[split] = split.rule(self, *split.args)
        return known

    def rows(self, split: Split) -> int:
        """The number of a split's rows that this rank has."""
        if self.ranks == 1 and type(split) is SplitName and split.rule is _even:
            return self.extent(split.args[0])
        return self.split(split).sizes[self.rank]

    def first_row(self, split: Split) -> int:
        return self.rank and self.split(split).bounds[self.rank]

    def count(self, var: Var) -> int:
        """How many of an array's values this rank has."""
        if var.layout and (split := var.layout.split):
            return self.rows(split) * self.extent(var.width)
        return self.var(var).nbytes(0) // var.dtype.itemsize

    def var(self, var: Var) -> Var:
        if not var.shape:
            return var
        shape, layout = list(map(self.extent, var.shape)), var.layout
        if layout and layout.split:
            layout = Layout(layout.axis, split := self.split(layout.split), layout.row_major)
            shape[layout.axis] = sum(split.sizes)
        return Var(var.id, tuple(shape), var.dtype, layout)

    def __call__(self, number: Any) -> Any:
        """The value of a number, which may be a `Late` or an `Extent`."""
        if (kind := type(number)) is Late:
            return number.value(self)
        return self.extent(number) if kind is Extent else number


NO_SIZES = Sizes((), (), 1)


def even(total: int) -> SplitName:
    return SplitName((total,), None, _even, (total,))


def given(total: int, number: int, unordered: Any) -> SplitName:
    """Names one of a run's own splits. If it has an order, `unordered` names the contiguous one."""
    return SplitName((total,), unordered and _SOME_ORDER, _given, (number,), unordered)


def _even(sizes: Sizes, total: int) -> Split:
    return Split.even(sizes.extent(total), sizes.ranks)


def _given(sizes: Sizes, number: int) -> Split:
    return sizes.splits[number]


class Late:
    """A number that is known only with a run's sizes. Code may compute with it, but not test it."""

    __slots__ = "args", "function"

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        """With no `args`, the function takes the sizes."""
        self.function, self.args = function, args

    def value(self, sizes: Sizes) -> Any:
        return self.function(*map(sizes, self.args)) if self.args else self.function(sizes)

    def __bool__(self) -> bool:
        raise AssertionError("a kernel's text must not depend on a size")

    def __add__(self, other: Any) -> Any:
        return late(operator.add, self, other)

    def __sub__(self, other: Any) -> Any:
        return late(operator.sub, self, other)

    def __mul__(self, other: Any) -> Any:
        return late(operator.mul, self, other)

    def __floordiv__(self, other: Any) -> Any:
        return late(operator.floordiv, self, other)

    __radd__, __rmul__ = __add__, __mul__


_LATE_KINDS = frozenset([Late, Extent])


def late(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`: at once if they are all known, and otherwise as a `Late`."""
    return function(*args) if _LATE_KINDS.isdisjoint(map(type, args)) else Late(function, *args)


SIZES = Late(lambda sizes: sizes)


def rows_in(split: Split) -> Any:
    """The number of a split's rows that the rank has, as a `Late`."""
    return Late(Sizes.rows, SIZES, split)


def first_row_in(split: Split) -> Any:
    return Late(Sizes.first_row, SIZES, split)


def count_of(var: Var) -> Any:
    """The number of an array's values that the rank has, as a `Late`."""
    if not var.split:
        return Late(Sizes.count, SIZES, var)
    return rows_in(var.split) * var.width if len(var.shape) > 1 else rows_in(var.split)
