"""What a queue of units is asked to do, and what follows from that alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from ..contract.errors import Error, InputError
from ..contract.splits import MOST_ROWS
from ..support.settings import whole_number
from .analysis import Summary, analyse, with_types
from .arguments import supported_dtype
from .ir import Function
from .typed import TypedFunction
from .types import ROW, ArrayOf, Record, Scalar, Type

_WORD = np.dtype(np.int64)
OWN_FIELDS = {"id": ROW, "_seed": Scalar(_WORD), "_draws": Scalar(_WORD)}
MAX_STEPS = 1_000_000


class Scratch(NamedTuple):
    name: str
    length: int
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


@dataclass(frozen=True)
class Recipe:
    step: Function
    scratch: tuple[Scratch, ...]
    capacity: int | None
    steps_per_round: int | None
    max_steps: int

    @classmethod
    def checked(
        cls, step: Any, scratch: Any, capacity: Any, steps_per_round: Any, max_steps: Any
    ) -> Self:
        return cls(
            function_of(step),
            _checked_scratch({} if scratch is None else scratch),
            capacity if capacity is None else whole_number("capacity", capacity, most=MOST_ROWS),
            steps_per_round
            if steps_per_round is None
            else whole_number("steps_per_round", steps_per_round, most=MOST_ROWS),
            whole_number("max_steps", max_steps),
        )

    def record(self, fields: Mapping[str, ArrayOf]) -> Record:
        """A unit's type, for the arrays of which it is a row."""
        names = [*OWN_FIELDS, *fields, *(vector.name for vector in self.scratch)]
        for name in names:
            if names.count(name) > 1 or name == "random":
                raise InputError(f"a unit already has a {name!r}; give that field another name")
        rows = {
            name: Scalar(whole.dtype) if whole.ndim == 1 else ArrayOf(whole.dtype, whole.ndim - 1)
            for name, whole in fields.items()
        }
        vectors = {vector.name: ArrayOf(vector.dtype, 1) for vector in self.scratch}
        return Record(tuple((OWN_FIELDS | rows | vectors).items()))

    def typed(self, fields: Mapping[str, ArrayOf], shared: tuple[Type, ...]) -> TypedFunction:
        return with_types(self.step, (self.record(fields), *shared))

    def summary(self, fields: Mapping[str, ArrayOf], shared: tuple[Type, ...]) -> Summary:
        summary = analyse(self.step, (self.record(fields), *shared))
        for (position, *_), line in summary.writes.items():
            if position:
                name = self.step.parameters[int(position)]
                raise InputError(f"{name} is shared by all units, so it is read-only, at {line}")
        return summary


def function_of(kernel: Any) -> Function:
    function = kernel if isinstance(kernel, Function) else getattr(kernel, "_ir", None)
    if not isinstance(function, Function):
        raise InputError(f"{kernel!r} is not a kernel; decorate it with @gf.kernel")
    return function


def _checked_scratch(scratch: Any) -> tuple[Scratch, ...]:
    try:
        declared = [(name, length, np.dtype(dtype)) for name, (length, dtype) in scratch.items()]
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"scratch must be {{name: (length, dtype)}}, not {scratch!r}") from None
    return tuple(
        Scratch(name, whole_number(f"the length of {name}", length), supported_dtype(name, dtype))
        for name, length, dtype in declared
    )


def count_units(units: Any) -> int:
    if not isinstance(units, Mapping) or not units or not all(isinstance(n, str) for n in units):
        raise InputError("units must be a dict of arrays by name, with a row for each unit")
    shapes = {name: np.shape(array) for name, array in units.items()}
    (rows, *others) = {shape[:1] for shape in shapes.values()}
    if others or not rows:
        raise InputError(f"each array of units needs a row for each unit, but they are {shapes}")
    return rows[0]


def seed_word(seed: Any) -> int:
    return whole_number("seed", seed, least=0)


def never_ends(unit: int, max_steps: int) -> Error:
    return Error(
        f"unit {unit} is still running after {max_steps:,} steps; if it will end, raise max_steps"
    )
