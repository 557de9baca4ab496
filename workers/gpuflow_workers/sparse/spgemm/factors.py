"""The two factors of a product as one rank's kernels read them, and how it gets them."""

from typing import Any, NamedTuple

import numpy as np

from ...codegen.ctext.stand_ins import HasStandIn
from ...contract.splits import MOST_ROWS, Split
from ...primitives.communicator import Communicator, Requests
from ...primitives.exchange import own_and_remote
from ..patterns import LocalRows, require_room, take_rows, too_many_entries

_NARROW = 1 << 20
"""Up to this many columns, or a few for each entry, a CPU keeps a cell for every column."""


class Factors(NamedTuple):
    """A product's factors on one rank. Indices have 32 bits, and values one dtype, if any."""

    left: LocalRows
    """Its columns count through the rank's own rows of `right`, and then through the halo's."""
    right: LocalRows
    """Its `indptr` runs on past its own entries, into those of the halo."""
    halo: LocalRows
    width: Any
    has_halo: bool = True


class ProductRows(HasStandIn):
    """The patterns of a product and of its factors, for a plan that computes the values."""

    sizes = ("_width",)
    description = "the patterns of a product"

    def __init__(self, factors: Factors, result: LocalRows) -> None:
        self._arrays = [list(part[:2]) for part in (*factors[:3], result)]
        self._width, self._has_halo = factors.width, factors.has_halo

    @property
    def read_arrays(self) -> list[Any]:
        return [array for pair in self._arrays for array in pair if array is not None]

    def with_values(self, *values: Any) -> tuple[Factors, LocalRows]:
        """The factors and the result, given the values of left, right, the halo and the result."""
        left, right, halo, result = (
            LocalRows(indptr, indices, data)
            for (indptr, indices), data in zip(self._arrays, values, strict=True)
        )
        return Factors(left, right, halo, self._width, self._has_halo), result


class Needs(NamedTuple):
    """Which rows of the right factor the ranks need of each other."""

    places: Any
    """The left factor's columns, as `Factors` counts them."""
    requests: Requests


def needs_of(comm: Communicator, columns: Any, split: Split) -> Needs:
    places, remote = own_and_remote(comm, columns, split)
    needed, where = comm.distinct(columns[remote], split.total)
    places[remote] = split.sizes[comm.rank] + where
    return Needs(places, comm.ask(needed, split))


def halo_lengths(comm: Communicator, right: LocalRows, requests: Requests) -> tuple[Any, Any]:
    """The lengths of the rows that the rank sends, and of those that it receives."""
    rows, sent, received = requests
    lengths = (right.indptr[1:][rows] - right.indptr[:-1][rows]).astype(np.int64)
    return lengths, comm.exchange(lengths, sent, received)


def with_halo(
    comm: Communicator, left: LocalRows, right: LocalRows, width: int, needs: Needs
) -> tuple[Factors, Split, Split]:
    """The factors with their halo, and the entries sent to and received from each rank."""
    leaving, arriving = map(comm.offsets, halo_lengths(comm, right, needs.requests))
    sent, received = (
        Split.between(comm.on_host(offsets[comm.xp.asarray(rows.bounds)]))
        for offsets, rows in zip((leaving, arriving), needs.requests[1:], strict=True)
    )
    Split((len(right.indices) + received.total,)).require_within_limit()
    require_room(comm, right, received.total)
    _, *packed = take_rows(comm, right, needs.requests.rows)
    indices, data = (a if a is None else comm.exchange(a, sent, received) for a in packed)
    indptr = comm.xp.concatenate([right.indptr, len(right.indices) + arriving[1:]])
    right, halo = right._replace(indptr=indptr), LocalRows(None, indices, data)
    return Factors(left._replace(indices=needs.places), right, halo, width), sent, received


def alone(left: LocalRows, right: LocalRows, width: int) -> Factors:
    """The factors for a gang of one, which has no halo."""
    halo = LocalRows(None, right.indices[:0], None if right.data is None else right.data[:0])
    return Factors(left, right, halo, width, has_halo=False)


def narrowed(
    comm: Communicator, factors: Factors, result: LocalRows | None = None
) -> tuple[Factors, LocalRows | None, Any]:
    """The factors and result with 32-bit indices.

    If most columns are unused they are renumbered, and the old numbers are returned too.
    """
    left, right, halo, width, has_halo = factors
    parts, columns = [right, halo, *([result] if result else [])], None
    lengths = [len(part.indices) for part in parts]
    if (most := max(len(left.indices), *lengths)) > MOST_ROWS:
        raise too_many_entries(most)
    if width > min(MOST_ROWS, max(_NARROW, 4 * sum(lengths))):
        columns, new = comm.distinct(comm.xp.concatenate([part.indices for part in parts]), width)
        runs, width = Split(tuple(lengths)).runs(), len(columns)
        parts = [part._replace(indices=new[run]) for part, run in zip(parts, runs, strict=True)]
    left, right, halo, *rest = map(_in_32_bits, (left, *parts))
    return Factors(left, right, halo, width, has_halo), rest[0] if rest else None, columns


def _in_32_bits(rows: LocalRows) -> LocalRows:
    indptr, indices, data = rows
    if indptr is not None and indptr.itemsize != 4:
        indptr = indptr.astype(np.int32)
    return LocalRows(indptr, indices if indices.itemsize == 4 else indices.astype(np.int32), data)
