"""Explicit ways to split rows over the workers, for the `split=` of matrices and arrays.

Without a `split=`, these rules apply:

- A matrix is cut into consecutive runs of rows of equal cost, where a row costs its entries plus 6.
  Runs of equal length are used if they are within 3% of that balance.
- A vector takes the split of the matrix that it is used with, and is moved if it meets two that
  differ.
- An array that meets no matrix is split evenly if it is large. Otherwise every worker has all of
  it.
- A matrix, its transpose, the terms of a sum, and a solver's `A` and `M` share one split, unless
  that is over 10% out of balance for one of them, or they are already prepared.

A matrix's columns are split as its rows if it is square, and otherwise evenly. A pair of splits
sets both. With `gf.csr(P, split=(Like(A), Like(B)))`, the vectors in `A @ (P @ (B @ x))` are never
redistributed.
"""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.splits import Split

__all__ = ["Block", "Cyclic", "GBlock", "Like"]


def __dir__() -> list[str]:
    return __all__


@dataclass(frozen=True)
class Block:
    """Runs of ceil(n / workers) rows: 10 rows on 4 workers are 3, 3, 3 and 1.

    >>> gf.arange(4, split=gf.split.Block()).compute()
    array([0, 1, 2, 3])
    """


@dataclass(frozen=True)
class Cyclic:
    """Runs of `width` rows, dealt to the workers in turn.

    With a width of 2, the first of 4 workers has rows 0, 1, 8 and 9.

    >>> gf.arange(4, split=gf.split.Cyclic(2)).compute()  # in your order
    array([0, 1, 2, 3])
    """

    width: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.width, Integral) or self.width < 1:
            raise InputError(f"{self} needs a whole width of 1 or more")


@dataclass(frozen=True, init=False)
class GBlock:
    """Runs of the given sizes, one for each worker. A size may be 0.

    >>> with gf.Engine(device="reference"):  # it has one worker
    ...     gf.arange(4, split=gf.split.GBlock([4])).compute()
    array([0, 1, 2, 3])
    """

    sizes: tuple[int, ...]

    def __init__(self, sizes: Iterable[int]) -> None:
        object.__setattr__(self, "sizes", tuple(map(operator.index, sizes)))
        if any(size < 0 for size in self.sizes):
            raise InputError(f"{self} has a negative size")


@dataclass(frozen=True)
class Like:
    """The split that a `gf.Matrix` has for its rows, with any relabelling.

    Using this split prepares the matrix. `Like(A.T)` is the split of its columns.

    >>> A = gf.gallery.poisson2d(2)
    >>> gf.zeros(4, split=gf.split.Like(A)).compute()
    array([0., 0., 0., 0.])
    """

    matrix: Any

    def __post_init__(self) -> None:
        if not hasattr(self.matrix, "_row_split"):
            raise InputError(f"gf.split.Like needs a gf.Matrix, not {type(self.matrix).__name__}")


Explicit = Block | Cyclic | GBlock | Like
MatrixSplit = Explicit | tuple[Explicit, Explicit]
"""The split of a matrix's rows, or a pair of splits for its rows and its columns."""


def of_rows(split: MatrixSplit | None) -> Explicit | None:
    if not isinstance(split, tuple):
        return split
    if len(split) != 2 or not all(isinstance(each, Explicit) for each in split):
        raise InputError(f"a matrix's split is one of gf.split or a pair of them, not {split!r}")
    return split[0]


def resolved(split: Any, rows: int, workers: int) -> Split:
    match split:
        case Block():
            return Split.even(rows, workers)
        case Cyclic():
            return Split.cyclic(rows, workers, int(split.width))
        case GBlock():
            if len(split.sizes) != workers or sum(split.sizes) != rows:
                raise InputError(f"{split} does not split {rows} rows over {workers} worker(s)")
            return Split(split.sizes)
        case Like():
            if split.matrix.shape[0] != rows:
                raise InputError(f"{split} does not split {rows} rows")
            return split.matrix._row_split()
    raise InputError(
        f"split must be gf.split.Block(), Cyclic(), GBlock(sizes) or Like(A), not {split!r}"
    )
