"""Backups in host memory. Each rank's part stays with it, and with another rank, its *keeper*."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from ..contract import csr
from ..contract.pieces import Piece
from ..transports.parcels import exchange_objects
from .store import Rank


class Part(NamedTuple):
    rows: Any
    """A matrix's rows, or an array's with its split axis first."""
    ids: np.ndarray | None = None
    """The rows' ids, if their split has an order."""

    @classmethod
    def of(cls, piece: Piece, axis: int) -> "Part":
        return cls(np.moveaxis(piece.values, axis, 0), piece.ids)

    @property
    def nbytes(self) -> int:
        rows = csr.nbytes(self.rows) if issparse(self.rows) else self.rows.nbytes
        return rows + (0 if self.ids is None else self.ids.nbytes)


Backups = dict[Hashable, dict[int, Part]]
"""What a worker has under one key: by a name, and then by the rank whose part it is."""


def has_room(rank: Rank[Any], nbytes: int, keepers: Sequence[int]) -> bool:
    """Whether every rank has room for its own parts, of `nbytes`, and for those it keeps."""
    gang = rank.gang
    sizes = gang.all_gather(nbytes)
    wards = sum(n for n, keeper in zip(sizes, keepers, strict=True) if keeper == gang.rank)
    return all(gang.all_gather(rank.store.has_room_for_backup(nbytes + wards)))


def shared(rank: Rank[Any], parts: dict[Hashable, Part], keepers: Sequence[int]) -> Backups:
    """Sends this rank's parts to its keeper. Returns them with those that it is to keep."""
    store, gang, transport = rank
    assert transport
    came = exchange_objects(store.device, gang, transport, {keepers[gang.rank]: parts})
    came[gang.rank] = parts
    store.metrics.bytes_saved += sum(part.nbytes for part in parts.values())
    return {name: {owner: theirs[name] for owner, theirs in came.items()} for name in parts}


def bytes_of(kept: Sequence[Backups]) -> int:
    parts = (part for each in kept for own in list(each.values()) for part in own.values())
    return sum(part.nbytes for part in parts)
