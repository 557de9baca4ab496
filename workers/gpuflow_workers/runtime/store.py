"""What a rank keeps between gangs, by key. By itself it serves the reference engine."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from scipy.sparse import csr_array

from ..contract.errors import Error
from ..contract.metrics import Metrics
from ..primitives.communicator import Budget, Communicator
from ..sparse.block import Spillable, StoredBlock
from ..sparse.patterns import LocalRows, row_ids
from ..transports.base import Transport
from ..transports.gang import Gang

T = TypeVar("T")


class Kept(dict[str, T]):
    def __missing__(self, key: str) -> T:
        raise Error("a value is missing from its worker, which may have restarted")


class Store(Budget):
    """Keys name arrays and blocks. "KEY#data", "#indices" and "#rows" are a block's arrays."""

    device: Any = None

    def __init__(self) -> None:
        self.metrics = Metrics()
        self.arrays: Kept[Any] = Kept()
        """The rank's part of each array, flat. A matrix's values may be `Spillable`."""
        self.blocks: Kept[StoredBlock] = Kept()
        self.orders: Kept[np.ndarray] = Kept()
        self._kinds: list[Kept[Any]] = [self.arrays, self.blocks, self.orders]

    def keep(self, key: str, vector: Any) -> None:
        self.arrays[key] = vector

    def keep_block(self, key: str, block: StoredBlock) -> None:
        self.blocks[key] = block

    def block(self, key: str) -> StoredBlock:
        return self.blocks[key]

    def held_as(self, key: str, rank: int) -> Any:
        """An array as it is kept, which may be `Spillable`."""
        of, _, name = key.partition("#")
        if not name:
            return self.arrays[key]
        block = self.block(of)
        if name == "rows" and name not in block.arrays:
            work = Communicator(self.device, entries_to_work_on(block), Gang(rank), None, self)
            ids = row_ids(work, work.fetched(block["indptr"].nearest), block.entries, block.split)
            block.arrays[name] = Spillable(ids)
            self.keep_block(of, block)
        return block[name]

    def to_host(self, array: Any) -> np.ndarray:
        return array

    def on_host(self, given: Any, rank: int = 0) -> Any:
        """The rank's part of a resident array, flat, if `given` is a key; and else `given`."""
        if not isinstance(given, str):
            return given
        held = self.held_as(given, rank)
        if isinstance(held, Spillable):
            return self.to_host(held.device) if held.host is None else held.host
        return self.to_host(held)

    def rows(self, key: str) -> csr_array:
        """A block's rows on the host."""
        return self.block(key).rows(self.to_host)

    def on_device(self, held: Any) -> Any:
        return held.nearest if isinstance(held, Spillable) else held

    def release(self, key: str) -> None:
        """Frees a key's value. Any thread may call it, since a running job holds what it uses.

        A key that ends in a slash stands for all that begin with it.
        """
        if key.endswith("/"):
            self.release_all(key)
        for kind in self._kinds:
            kind.pop(key, None)

    def release_all(self, prefix: str) -> None:
        for key in self.held():
            if key.startswith(prefix):
                self.release(key)

    def held(self) -> set[str]:
        return {key for kind in self._kinds for key in list(kind)}


def entries_to_work_on(block: StoredBlock) -> float:
    """A block's size for an `Arranger`. It is infinite if only the device has the block."""
    return block.entries if block.is_on_host else inf


S = TypeVar("S", bound=Store, covariant=True)


class Rank(NamedTuple, Generic[S]):
    """What a job runs with."""

    store: S
    gang: Gang
    transport: Transport | None = None

    def communicator(self, entries: float = 0) -> Communicator:
        """A communicator for work on this many entries. By default it works on the host."""
        return Communicator(self.store.device, entries, self.gang, self.transport, self.store)

    def array(self, given: Any, comm: Communicator) -> Any:
        """An array where `comm` works, from its key, a `Spillable` or the array itself."""
        held = self.store.held_as(given, self.gang.rank) if isinstance(given, str) else given
        if not isinstance(held, Spillable):
            return comm.fetched(held)
        if comm.xp is not np:
            return self.store.on_device(held)
        return comm.fetched(held.device) if held.host is None else held.host

    def pattern(self, block: StoredBlock, comm: Communicator) -> LocalRows:
        return LocalRows(self.array(block["indptr"], comm), self.array(block["indices"], comm))


@dataclass(frozen=True)
class Job:
    """One rank's task in a gang: `function(rank, *args)`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def perform(self, rank: Rank[Store]) -> Any:
        return self.function(rank, *self.args)
