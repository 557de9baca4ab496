"""A unit of an ordered queue as a Python object."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.support.seeds import PROCESS

from .kernel import random_kernel

_RESERVED = ("id", "random", "_seed", "_draws", "_fields", "_row")


class Unit:
    """Row `id` of the arrays in `units`, as a queue's step sees it. Assignments go to the arrays.

    - `unit.v` is a number if `units["v"]` has one dimension. Assignment casts to the array's dtype.
    - `unit.band[j]` is an element of the row if `units["band"]` has two dimensions, or an element
      of the `scratch` vector of that name.
    - `unit.id` is the row's number, and is read-only.

    `while step(unit): pass` does in Python what a `gf.OrderedQueue` does with that row, given the
    same `seed`. With no seed, each unit draws new numbers.

    >>> units = {"v": np.array([12, 5, 8])}
    >>> gf.Unit(units, 2).v //= 2
    >>> units["v"]
    array([12,  5,  4])
    """

    id: int
    _fields: dict[str, tuple[np.ndarray, int]]

    def __init__(
        self,
        units: Mapping[str, np.ndarray],
        id: int,
        *,
        scratch: Mapping[str, tuple[int, DTypeLike]] | None = None,
        seed: int | None = None,
    ) -> None:
        rows = {name: (array, id) for name, array in units.items()}
        for name, (length, dtype) in (scratch or {}).items():
            if name in rows:
                raise InputError(f"{name!r} names both a field and scratch")
            rows[name] = np.zeros((1, length), dtype), 0
        for name in _RESERVED:
            if name in rows:
                raise InputError(f"a unit's field cannot be called {name!r}")
        seed = PROCESS.next_seed() if seed is None else seed
        if not -(2**63) <= seed < 2**63:
            raise InputError(f"a seed must fit an int64, and {seed} does not")
        rows |= {"_seed": (np.array([seed], np.int64), 0), "_draws": (np.zeros(1, np.int64), 0)}
        self.__dict__.update(id=int(id), _fields=rows)

    def random(self) -> np.float64:
        """The unit's next random float64, from 0 up to 1.

        It depends only on the seed, the unit's id and the count of its draws.
        """
        with np.errstate(over="ignore"):
            return random_kernel()(self)

    def __getattr__(self, name: str) -> Any:
        array, row = self._row(name)
        return array[row]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "id":
            raise AttributeError("a unit's id is read-only")
        array, row = self._row(name)
        array[row] = value

    def _row(self, name: str) -> tuple[np.ndarray, int]:
        try:
            return self.__dict__["_fields"][name]
        except KeyError:
            raise AttributeError(f"the unit has no field {name!r}") from None

    def __repr__(self) -> str:
        shown = (f", {name}={getattr(self, name)}" for name in self._fields if name[0] != "_")
        return f"Unit(id={self.id}{''.join(shown)})"
