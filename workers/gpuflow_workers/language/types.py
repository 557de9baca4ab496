"""The types of a kernel's arguments."""

from dataclasses import dataclass

import numpy as np

DTYPES = frozenset(
    map(np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16"))
)


@dataclass(frozen=True)
class Scalar:
    dtype: np.dtype
    weak: bool = False
    """Whether it stands for a Python number, which gives way to a NumPy scalar's dtype."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))

    @property
    def python(self) -> type:
        """The Python number of its kind."""
        return {"b": bool, "f": float, "c": complex}.get(self.dtype.kind, int)

    def __str__(self) -> str:
        return self.python.__name__ if self.weak else f"np.{self.dtype}"


@dataclass(frozen=True)
class Row(Scalar):
    """An int that numbers a row, and so is neither negative nor huge."""


@dataclass(frozen=True)
class ArrayOf:
    dtype: np.dtype
    ndim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))

    def __str__(self) -> str:
        return f"a {self.ndim}-D array of {self.dtype}"


@dataclass(frozen=True)
class MatrixOf:
    dtype: np.dtype

    def __str__(self) -> str:
        return f"a sparse matrix of {self.dtype}"


@dataclass(frozen=True)
class Record:
    fields: tuple[tuple[str, Scalar | ArrayOf], ...]

    def __str__(self) -> str:
        return "a unit"


Type = Scalar | ArrayOf | MatrixOf | Record

BOOL, INT, FLOAT, COMPLEX = (Scalar(np.dtype(code), weak=True) for code in ("?", "i8", "f8", "c16"))
WEAK = {bool: BOOL, int: INT, float: FLOAT, complex: COMPLEX}
ROW = Row(INT.dtype, weak=True)
UNSIGNED = Scalar(np.dtype(np.uint64), weak=True)
"""An int that is not negative, and may need all 64 bits."""
NONE = Scalar(np.dtype(object))
"""The type of what a kernel gives when it returns nothing."""


def scalar_type(value: object) -> Scalar | None:
    """None if it is not a number that kernels know."""
    if isinstance(value, np.generic):
        return Scalar(value.dtype) if value.dtype in DTYPES else None
    return next((type_ for kind, type_ in WEAK.items() if isinstance(value, kind)), None)
