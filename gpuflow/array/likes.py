"""Reads a `like=`: the shape and dtype of a result, or a tuple of such."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuflow_workers.contract.dtypes import supported
from gpuflow_workers.contract.errors import InputError

from ..trace.values import Type


class Likes:
    def __init__(self, like: Any, name: str = "like") -> None:
        self._several = isinstance(like, tuple | list)
        self.each = list(like) if self._several else [like]
        self.types = list(map(_type_of, self.each))
        if not self.types:
            raise InputError(f"{name}= declares no result")
        self._name = name

    @property
    def rows(self) -> int:
        """The number of rows that all the results share. Raises if they differ."""
        (first, *others) = {shape[:1] for shape, _ in self.types}
        if others or not first:
            shapes = [shape for shape, _ in self.types]
            raise InputError(f"{self._name}= needs arrays of equally many rows, not {shapes}")
        return first[0]

    def arranged(self, results: Sequence[Any]) -> Any:
        return tuple(results) if self._several else results[0]


def _type_of(like: Any) -> Type:
    if isinstance(like, type | np.dtype):
        raise InputError(f"give an array or a number of the right shape and dtype, not {like!r}")
    like = like if hasattr(like, "shape") else np.asarray(like)
    return Type(tuple(like.shape), supported(like.dtype))
