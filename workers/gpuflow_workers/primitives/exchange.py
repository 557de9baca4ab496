"""Plans the exchange that brings each rank the rows at some positions. A halo is one case."""

from typing import Any, NamedTuple

import numpy as np

from ..contract.splits import MOST_ROWS, Split
from .communicator import Communicator

_MOST_OF_THE_VECTOR = 0.75


class ExchangePlan(NamedTuple):
    how: str
    """How the rows travel; see `Partition.halo`."""
    sends: tuple[slice, ...]
    """For each rank, its run of the packed rows or of the array."""
    receives: Split


class Planned(NamedTuple):
    plan: ExchangePlan
    pack: Any
    """The rows to pack, unless they are sent straight from the array."""
    places: Any
    """For each position: its row, counting through the rank's own and then those received."""
    remote: Any
    """Which of the positions other ranks have."""


def own_and_remote(comm: Communicator, positions: Any, split: Split) -> tuple[Any, Any]:
    """The positions as rows of this rank, in 32 bits, and which of them are other ranks'."""
    own = split.rows(comm.rank)
    places = positions - own.start if len(positions) else positions.copy()
    # Without a sign, those before the rank's rows are beyond them too, which saves two passes.
    remote = comm.xp.flatnonzero(places.view(f"u{places.itemsize}") >= own.stop - own.start)
    return places.astype(np.int32, copy=False), remote


def plan_exchange(comm: Communicator, positions: Any, split: Split, must_pack: bool) -> Planned:
    """Plans how to get the rows at these positions. All ranks must call it."""
    own, width = split.rows(comm.rank), split.sizes[comm.rank]
    if comm.size == 1:
        plan = ExchangePlan("", (slice(0, 0),), Split((0,)))
        return Planned(plan, None, positions.astype(np.int32, copy=False), np.zeros(0, np.int32))
    places, remote = own_and_remote(comm, positions, split)
    needed, where = comm.distinct(outside := positions[remote], split.total)
    pack, sent, received = comm.ask(needed, split)
    Split((max(width + len(needed), len(pack)),)).require_within_limit()
    how, sends = "packed", sent.runs()
    if not must_pack:
        ends = [
            (int(pack[r.start]), int(pack[r.stop - 1]) + 1) if n else (0, 0)
            for r, n in zip(sends, sent.sizes, strict=True)
        ]
        in_runs = [stop - start for start, stop in ends] == list(sent.sizes)
        halos, all_in_runs = zip(*comm.gang.all_gather((len(needed), in_runs)), strict=True)
        if all(all_in_runs):
            how, sends = "in runs" * any(halos), tuple(slice(*pair) for pair in ends)
        elif split.total <= MOST_ROWS and sum(halos) > _MOST_OF_THE_VECTOR * split.total * (
            comm.size - 1
        ):
            how, where = "all-gathered", outside - width * (outside >= own.stop)
            sends = tuple(slice(0, width * (peer != comm.rank)) for peer in range(comm.size))
            received = Split(tuple(n * (peer != comm.rank) for peer, n in enumerate(split.sizes)))
    places[remote] = width + where
    pack = pack.astype(np.int32, copy=False) if how == "packed" else None
    return Planned(ExchangePlan(how, sends, received), pack, places, remote)
