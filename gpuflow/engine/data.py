"""What a program's inputs can be, besides host arrays and functions."""

import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow_workers.contract.analyses import Partition
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Layout, Shape
from gpuflow_workers.contract.splits import Split

if TYPE_CHECKING:
    from .lineage import Step


@dataclass(eq=False, slots=True, weakref_slot=True)
class Token:
    """Stands for something on the workers, which is freed when the token is."""

    key: str
    holders: tuple[str, ...]
    """The id of the worker of each rank, when it was made."""
    release: Callable[[str], None]

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.release(self.key)


@dataclass(eq=False)
class Held:
    """A value on the workers. When they change, it is moved or made again, under a new token."""

    token: Token
    shape: Shape
    dtype: np.dtype
    _: KW_ONLY
    fingerprint: int = 0
    lineage: "Step | None" = None
    origin: str = ""
    """The user's line that made it."""

    @property
    def key(self) -> str:
        return self.token.key

    def become(self, other: "Held") -> None:
        """Takes over an equal value's storage, and keeps its own lineage."""
        own = {"fingerprint": self.fingerprint, "lineage": self.lineage, "origin": self.origin}
        vars(self).update(vars(other) | own)


@dataclass(eq=False)
class Resident(Held):
    """An array on the devices."""

    layout: Layout | None = None
    """None for a snapshot, which no plan has placed yet."""
    order: Token | None = None
    """Keeps the relabelling of its rows alive."""

    @property
    def split(self) -> Split | None:
        return self.layout.split if self.layout else None


@dataclass(frozen=True, eq=False)
class Chunked:
    """A Dask array of NumPy chunks, persisted on the engine's cluster."""

    array: Any


def as_declared(values: np.ndarray, shape: Shape) -> np.ndarray:
    """Checks a chunk's shape, since Dask does not, and kernels trust it."""
    if values.shape != shape:
        raise InputError(f"a Dask array's chunks declare shape {shape}, but have {values.shape}")
    return values


@dataclass(eq=False)
class Stored(Held):
    """A matrix's rows as they came, in the user's numbering: a pattern, and values of `dtype`."""

    rows: Split
    entries: Split
    notes: frozenset[str] = frozenset()
    """Remarks on its making: "zeros" or "batched" for a product, "reordered" for triples."""

    def __post_init__(self) -> None:
        columns = Split.even(self.shape[1], len(self.rows.sizes))
        self.partition = Partition(self.rows, columns, self.entries)


@dataclass(eq=False)
class Backup(Held):
    """A value's parts in the workers' host memory, each held by its rank and by a keeper."""

    layout: Layout
    is_matrix: bool
    keepers: tuple[int, ...]
    nbytes: int
    name: Hashable = 0
    """Tells apart the backups of one checkpoint, which share a token."""


@dataclass(eq=False)
class Results(Held):
    """All the values that a driver has made, as one step of their lineages."""

    pickled: bytes
    values: list[Held]


@dataclass(frozen=True)
class Prepared:
    token: Token
    partition: Partition
    halo: Split
    orders: tuple[Token | None, ...] = ()
    """Keeps the relabellings of its splits alive."""


@dataclass(eq=False)
class OfStored:
    """An input that comes from a stored matrix, and lives and is recovered with it."""

    stored: Stored


@dataclass(eq=False)
class Entries(OfStored):
    """An array with an item for each entry: its "data", its "indices" or its "rows"."""

    name: str

    @property
    def key(self) -> str:
        return f"{self.stored.key}#{self.name}"

    @property
    def layout(self) -> Layout:
        return Layout(0, self.stored.entries)


@dataclass(eq=False)
class PatternData(OfStored):
    """A pattern as an input. The first program that multiplies by it partitions it."""

    relabel: str = "none"
    splits: tuple[Split, Split] | None = None
    """The splits of the rows and the columns, if the user has chosen them."""
    relatives: list[tuple["weakref.ref[PatternData]", bool]] = field(default_factory=list)
    """Patterns whose vectors it is likely to meet, each with whether that is its transpose."""
    prepared: Prepared | None = None

    def relate(self, other: "PatternData", is_transposed: bool) -> None:
        for own, relative in ((self, other), (other, self)):
            living = [pair for pair in own.relatives if pair[0]()]
            own.relatives = [*living, (weakref.ref(relative), is_transposed)]

    def prepared_for(self, holders: tuple[str, ...]) -> Prepared | None:
        return self.prepared if self.prepared and self.prepared.token.holders == holders else None
