"""Partitions a stored pattern for products over several ranks: its splits and its halo."""

from typing import NamedTuple

from ..contract.analyses import Partition, PatternKeys
from ..contract.splits import Relabelled, Split
from ..primitives.communicator import Communicator
from ..runtime.analyser import Analyser
from ..runtime.store import Rank, entries_to_work_on
from ..runtime.worker import Runtime
from ..sparse import partition


class WantedSplits(NamedTuple):
    rows: Split | None
    columns: Split | None
    binding: bool
    """Whether the splits must be used. Otherwise they are used only if they suit the pattern."""
    relabel: str
    order_key: str
    entries_key: str
    """The keys for any new order of the rows, and for the order of the entries that follows."""


def prepare(rank: Rank[Runtime], keys: PatternKeys, wanted: WantedSplits) -> tuple[Partition, int]:
    """Partitions a pattern. Returns the partition and the number of rows in this rank's halo."""
    runtime, analyser = rank.store, Analyser(rank)
    block, (rows, columns, *_) = runtime.block(keys.block), wanted
    is_square, stored = block.split.total == block.columns, block.split
    is_ordered = any(split and split.order for split in (rows, columns))
    entries = 0 if is_ordered else entries_to_work_on(block)
    comm = analyser.communicator("placing the matrix", entries, block.entries)
    own, even = rank.pattern(block, comm), Split.even(block.columns, comm.size)
    placed = None
    if rows:
        placed = partition.place(comm, own, stored, rows, columns or even, runtime.orders)
    if not placed or not (wanted.binding or partition.suits(comm, placed)):
        placed, rows = None, partition.by_cost(comm, own, stored)
        columns = rows if is_square else columns or even
        placed = partition.place(comm, own, stored, rows, columns, runtime.orders)
        if is_square and (to_beat := partition.halo_to_beat(comm, placed, wanted.relabel)):
            host = rank.communicator()
            own, method = rank.pattern(block, host), wanted.relabel
            if better := partition.relabelled(host, own, stored, method, wanted.order_key, to_beat):
                comm, placed = host, better
    return _keep(rank, analyser, comm, keys, wanted, placed)


def _keep(
    rank: Rank[Runtime],
    analyser: Analyser,
    comm: Communicator,
    keys: PatternKeys,
    wanted: WantedSplits,
    placed: partition.Placement,
) -> tuple[Partition, int]:
    entries = Split(tuple(rank.gang.all_gather(len(placed.own.indices))))
    if placed.ids is not None:
        rank.store.orders[wanted.order_key] = placed.ids
    if placed.own.data is not None:
        rank.store.orders[wanted.entries_key] = placed.own.data
        entries = Split(entries.sizes, Relabelled(wanted.entries_key, "their rows"))
    analysed = analyser.with_halo(comm, placed.own, placed.columns)
    assert analysed.exchange
    found = Partition(placed.rows, placed.columns, entries, analysed.exchange.how)
    analyser.keep(analyser.placed_rows(keys, found), analysed)
    return found, analysed.exchange.receives.total
