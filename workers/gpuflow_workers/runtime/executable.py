"""A plan made ready for one rank: its kernels, with the sizes and the addresses of one run."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from ..codegen.ctext.source import Buffer
from ..codegen.launches import Launches
from ..contract.plan import DeviceStep, Plan, Segment, steps_of
from ..contract.sizes import Sizes
from ..devices.base import Recording
from ..parts.queue import OrderedQueue
from ..support.lru import LRUCache
from .emitted import CELL, Emitted

KEPT_GRAPHS = 32
_GRAPHS_A_SEGMENT = 4


class Executable:
    """It holds addresses but no memory, so it is cheap to keep."""

    def __init__(self, emitted: Emitted, plan: Plan, sizes: Sizes) -> None:
        self.emitted, self.sizes = emitted, sizes
        # Steps go by their ids, and a cluster sends a new copy of the plan with each run.
        self.plan = emitted.plan.with_ends(plan.inputs, plan.outputs, sizes)
        self.scratch: list[int] = list(map(sizes, emitted.scratch_bytes))
        self.constants = {buffer: sizes(words) for buffer, words in emitted.constants.items()}
        self.rows, self.halo_bytes = sizes(emitted.rows), sizes(emitted.halo_bytes)
        self.traffic = {segment: sizes(nbytes) for segment, nbytes in emitted.traffic.items()}
        """By the id of a segment, the bytes that it moves."""
        self.seconds = {id(loop): loop.seconds(sizes) for loop in self.plan.loops}
        """By the id of a loop, a guess of an iteration's time."""
        self.graphs: LRUCache[Recording] = LRUCache(
            KEPT_GRAPHS + _GRAPHS_A_SEGMENT * len(self.traffic)
        )
        self.queues: dict[int, OrderedQueue] = {}
        """By the id of a call. Each keeps its graphs from one run to the next."""
        self.count = len(plan.buffers) + len(self.scratch)
        self.lengths = {at: sizes.count(var) for at, var in emitted.arrays.items()}
        """Of the arrays that a run allocates, by buffer."""
        self.nbytes = sum([n * plan.buffers[at].dtype.itemsize for at, n in self.lengths.items()])
        self.nbytes += sum(self.scratch) + CELL * (len(plan.buffers) - len(self.lengths))
        read = (plan.inputs[at] for at in plan.other_inputs if at not in plan.unread)
        ends = (var for var in (*read, *plan.outputs) if var.shape and var.is_array)
        self.passing = [var.nbytes(sizes.rank) for var in ends]
        """The bytes of each array that comes in or goes out."""
        self.has_run = False
        self._launches = {
            step: Launches([r.bound(sizes) for r in early], [r.bound(sizes) for r in late])
            for step, (early, late) in emitted.launches.items()
        }
        self._named: dict[int, Callable[[list[int]], Any]] = {}

    def launches(self, step: DeviceStep) -> Launches:
        return self._launches[id(step)]

    def named_by(self, segment: Segment, addresses: list[int]) -> Any:
        """Those of the buffers' addresses that a graph of the segment holds."""
        if id(segment) not in self._named:
            named = {self.emitted.limit.index}
            for step in steps_of((segment,)):
                named.update(self.plan.buffer_of[var.id] for var in step.reads + step.writes)
                early, late = self._launches.get(id(step), ([], []))
                for routine in early + late:
                    named.update(a.index for a in routine.arguments if isinstance(a, Buffer))
            self._named[id(segment)] = itemgetter(*named)
        return self._named[id(segment)](addresses)
