"""Explicit ways to split rows over the workers, for the `split=` of `gf.csr` and `gf.sync_in`."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass

from gpuflow_workers.errors import InputError
from gpuflow_workers.ir import Split

__all__ = ["Block", "GBlock"]


@dataclass(frozen=True)
class Block:
    """Runs of ceil(n / workers) rows: 10 rows on 4 workers are 3, 3, 3 and 1."""

    def resolve(self, rows: int, workers: int) -> Split:
        return Split.even(rows, workers)


@dataclass(frozen=True, init=False)
class GBlock:
    """Runs of the given sizes, one for each worker. A size may be 0."""

    sizes: tuple[int, ...]

    def __init__(self, sizes: Iterable[int]) -> None:
        object.__setattr__(self, "sizes", tuple(map(operator.index, sizes)))
        if any(size < 0 for size in self.sizes):
            raise InputError(f"{self} has a negative size")

    def resolve(self, rows: int, workers: int) -> Split:
        if len(self.sizes) != workers or sum(self.sizes) != rows:
            raise InputError(f"{self} does not split {rows} rows over {workers} worker(s)")
        return Split(self.sizes)
