"""What a program's inputs can be, besides host arrays and functions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuflow_workers.errors import InputError
from gpuflow_workers.ir import Layout, Partition, Shape
from gpuflow_workers.splits import Split


@dataclass(frozen=True, eq=False)
class Resident:
    """A token for a value on the workers. The value is freed when the token is."""

    key: str
    layout: Layout | None = None
    """An array without one is a snapshot, which no plan has placed yet."""
    order: "Resident | None" = None
    """Keeps the relabelling that its rows are in."""


@dataclass(frozen=True, eq=False)
class Chunked:
    """A Dask array of NumPy chunks, persisted on the engine's cluster."""

    array: Any


def as_declared(values: np.ndarray, shape: Shape) -> np.ndarray:
    """Dask does not hold chunks to their declared shapes, and kernels trust them."""
    if values.shape != shape:
        raise InputError(f"a Dask array's chunks declare shape {shape}, but have {values.shape}")
    return values


@dataclass(frozen=True)
class Stored:
    """A matrix's rows, in the workers' host memory and the user's numbering."""

    token: Resident
    shape: Shape
    dtype: np.dtype
    home: Split
    entries: Split


@dataclass(eq=False)
class Placement:
    """The splits that related matrices would like to share. The first to be prepared decides."""

    relabel: str
    splits: tuple[Split, Split] | None = None
    order: Resident | None = None


@dataclass(frozen=True)
class Prepared:
    token: Resident
    partition: Partition
    halo: str
    formats: tuple[dict[str, str], ...]
    """For each rank, the format of each part."""


@dataclass(eq=False)
class MatrixData:
    """A matrix that nothing will change, prepared on the devices at its first product."""

    stored: Stored
    placement: Placement
    format: str
    flipped: bool = False
    """Whether its rows are the placement's columns."""
    binding: bool = False
    """Whether it takes the placement's splits even if they are lopsided for it."""
    prepared: Prepared | None = None
