"""What a program's inputs can be, besides host arrays and functions."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Layout, Partition, Shape
from gpuflow_workers.contract.splits import Split

if TYPE_CHECKING:
    from .lineage import Lineage


@dataclass(frozen=True, eq=False)
class Token:
    """Stands for something on the workers, which is freed when the token is."""

    key: str
    holders: tuple[str, ...]
    """The id of the worker of each rank, when it was made."""


@dataclass(eq=False)
class Held:
    """A value on the workers. When they change, it is moved or made again, under a new token."""

    token: Token
    shape: Shape
    dtype: np.dtype
    _: KW_ONLY
    fingerprint: int = 0
    lineage: "Lineage | None" = None
    origin: str = ""
    """The user's line that made it."""

    @property
    def key(self) -> str:
        return self.token.key

    def become(self, other: "Held") -> None:
        """Takes the place of an equal value."""
        own = {"fingerprint": self.fingerprint, "lineage": self.lineage, "origin": self.origin}
        vars(self).update(vars(other) | own)


@dataclass(eq=False)
class Resident(Held):
    """An array on the devices."""

    layout: Layout | None = None
    """An array without one is a snapshot, which no plan has placed yet."""
    order: Token | None = None
    """Keeps the relabelling that its rows are in."""

    @property
    def split(self) -> Split | None:
        return self.layout.split if self.layout else None


@dataclass(frozen=True, eq=False)
class Chunked:
    """A Dask array of NumPy chunks, persisted on the engine's cluster."""

    array: Any


def as_declared(values: np.ndarray, shape: Shape) -> np.ndarray:
    """Dask does not hold chunks to their declared shapes, and kernels trust them."""
    if values.shape != shape:
        raise InputError(f"a Dask array's chunks declare shape {shape}, but have {values.shape}")
    return values


@dataclass(eq=False)
class Stored(Held):
    """A matrix's rows, in the workers' host memory and the user's numbering."""

    home: Split
    entries: Split


@dataclass(eq=False)
class Placement:
    """The splits that related matrices would like to share. The first to be prepared decides."""

    relabel: str
    splits: tuple[Split, Split] | None = None
    order: Token | None = None
    chosen_for: tuple[str, ...] | None = None
    """The workers, unless the splits are the user's."""


@dataclass(frozen=True)
class Prepared:
    token: Token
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
