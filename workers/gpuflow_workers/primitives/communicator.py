"""Moves arrays between the ranks of a gang, over its transport. All ranks must call each method."""

import sys
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..contract.csr import index_dtype
from ..contract.splits import Split, overlap
from ..transports.base import Message, Transport
from ..transports.gang import Gang
from .arranging import Arranger

T = TypeVar("T")


class Requests(NamedTuple):
    """What the ranks need of each other's rows of a split array."""

    rows: Any
    """The rows of this rank that the others need, rank after rank."""
    sent: Split
    received: Split


class Budget:
    """A memory budget for a job's work. This base class has no limit."""

    def free(self) -> int:
        """The most bytes that `allocate` could grant."""
        return sys.maxsize

    def allocate(self, what: str, needed: int, make: Callable[[], T]) -> T:
        """Calls `make` once there is room, or raises `OutOfMemory`."""
        return make()


class Communicator(Arranger):
    def __init__(
        self, device: Any, entries: float, gang: Gang, transport: Transport | None, budget: Budget
    ) -> None:
        super().__init__(device, entries)
        self.budget = budget
        self.gang, self.rank, self.size, self._transport = gang, gang.rank, gang.size, transport

    def all_to_all(self, arrays: Sequence[Any], sent: Split) -> tuple[list[Any], Split]:
        """Sends each rank its run of the arrays' rows. Returns what has come, and from whom."""
        if self.size == 1:
            return list(arrays), sent
        received = Split(tuple(self.gang.all_to_all(list(sent.sizes))))
        return [self.exchange(array, sent, received) for array in arrays], received

    def exchange(self, array: Any, sent: Split, received: Split) -> Any:
        """An `all_to_all` whose counts are known."""
        if self.size == 1:
            return array
        device, transport, row = self.device, self._transport, array.shape[1:]
        assert transport
        source = device.xp.ascontiguousarray(self.sent(array))
        target = device.xp.empty((received.total, *row), array.dtype)

        def messages(of: Any, split: Split) -> list[Message]:
            start, size = device.address(of), prod(row) * of.itemsize
            each = zip(range(self.size), split.bounds, split.sizes, strict=False)
            return [Message(peer, start + at * size, n * size) for peer, at, n in each if n * size]

        with self.gang.activity.spending("peer"):
            transport.start(messages(source, sent), messages(target, received), device.stream)
            transport.finish(device.stream)
            transport.wait(device.mark(device.stream))
        self.gang.inbox.raise_if_aborted()
        return self.fetched(target)

    def moved(self, rows: Any, source: Split, target: Split) -> Any:
        """Moves rows from one contiguous split to another."""
        if source == target:
            return rows

        def counts(own: Split, other: Split) -> Split:
            runs = (overlap(own.rows(self.rank), run) for run in other.runs())
            return Split(tuple(run.stop - run.start for run in runs))

        return self.exchange(rows, counts(source, target), counts(target, source))

    def whole(self, own: Any, split: Split) -> Any:
        """All of a vector, on every rank."""
        if self.size == 1:
            return own
        return self.exchange(self.xp.tile(own, self.size), Split((len(own),) * self.size), split)

    def split_of(self, count: int) -> Split:
        """The split of an array of which this rank has `count` rows."""
        return Split(tuple(self.gang.all_gather(count)))

    def by_owner(self, positions: Any, split: Split) -> tuple[Any, Split]:
        """The order that groups positions by their ranks, and how many each rank has."""
        if split.total and split == Split.even(split.total, self.size):
            owners = positions // np.array(split.sizes[0], index_dtype(split.total))[()]
        else:
            owners = self.xp.searchsorted(self.xp.asarray(split.bounds[1:-1]), positions, "right")
        order, starts = self.grouped(owners, self.size)
        return order, Split.between(self.on_host(starts))

    def send_to_owners(self, positions: Any, arrays: Sequence[Any], split: Split) -> list[Any]:
        """Sends each row of the arrays to the rank that has its position.

        Returns the positions that arrived, counted from the rank's first, and then their rows.
        """
        if self.size == 1:
            return [positions, *arrays]
        order, sent = self.by_owner(positions, split)
        (positions, *arrays), _ = self.all_to_all([a[order] for a in (positions, *arrays)], sent)
        return [positions - split.bounds[self.rank] if len(positions) else positions, *arrays]

    def permute(self, rows: Any, positions: Any, split: Split) -> Any:
        """Sends rows to their positions, and returns this rank's. Each position must occur once."""
        arrived, rows = self.send_to_owners(positions, [rows], split)
        return rows[self.inverse(arrived)]

    def ask(self, needed: Any, split: Split) -> Requests:
        """Tells each rank which of these rising positions are needed from it."""
        cuts = self.xp.searchsorted(needed, self.xp.asarray(split.bounds))
        received = Split.between(self.on_host(cuts))
        (rows,), sent = self.all_to_all([needed], received)
        return Requests(rows - split.bounds[self.rank] if len(rows) else rows, sent, received)

    def look_up(self, own: Any, split: Split, wanted: Any) -> Any:
        """`whole[wanted]`, of an array whose part on this rank is `own`."""
        if self.size == 1:
            return own[wanted]
        needed, places = self.distinct(wanted, split.total)
        rows, sent, received = self.ask(needed, split)
        return self.exchange(own[rows], sent, received)[places]

    def positions(self, split: Split) -> Any:
        """The positions that this rank holds."""
        own = split.rows(self.rank)
        return self.xp.arange(own.start, own.stop, dtype=np.int32 if split.total < 2**31 else None)
