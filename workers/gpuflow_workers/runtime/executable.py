"""A plan made ready for one rank: its kernels, with the sizes and the addresses of one run."""

from functools import cached_property
from operator import mul

from ..contract.plan import Plan
from ..contract.sizes import Sizes
from ..devices.base import Recording
from ..parts.queue import OrderedQueue
from ..support.lru import LRUCache
from .emitted import CELL, Emitted

KEPT_GRAPHS = 32
_GRAPHS_A_SEGMENT = 4


class Executable:
    """A plan's kernels bound to sizes. It holds addresses but no memory, so it is cheap to keep."""

    def __init__(self, emitted: Emitted, plan: Plan, sizes: Sizes) -> None:
        self.emitted, self.sizes = emitted, sizes
        # Steps are looked up by id, and a cluster sends a new copy of the plan with each run.
        self.plan = emitted.plan.with_ends(plan.inputs, plan.outputs, sizes)
        self.words = words = emitted.late.values(sizes)
        """Each launch picks its arguments from a frame's addresses followed by these."""
        self.scratch: tuple[int, ...] = emitted.scratch_bytes(words)
        self.constants = {buffer: words[at] for buffer, at in emitted.constants.items()}
        self.rows, self.halo_bytes = emitted.rows_and_halo_bytes(words)
        self.traffic = {segment: words[at] for segment, at in emitted.traffic.items()}
        """By the id of a segment, the bytes that it moves."""
        self.seconds = {id(loop): loop.seconds(sizes) for loop in self.plan.loops}
        """By the id of a loop, a guess of an iteration's time."""
        self.graphs: LRUCache[Recording] = LRUCache(
            KEPT_GRAPHS + _GRAPHS_A_SEGMENT * len(self.traffic)
        )
        self.queues: dict[int, OrderedQueue] = {}
        """By the id of a call. Each keeps its graphs from one run to the next."""
        self.count = len(plan.buffers) + len(self.scratch)
        self.lengths = dict(zip(emitted.arrays, lengths := emitted.lengths(words), strict=True))
        """The lengths of the arrays that a run allocates, by buffer."""
        self.nbytes = sum(map(mul, lengths, emitted.arrays.values()))
        self.nbytes += sum(self.scratch) + CELL * (len(plan.buffers) - len(self.lengths))
        self.has_run = False

    @cached_property
    def passing(self) -> list[int]:
        """The bytes of each array that comes in or goes out."""
        plan = self.plan
        read = (plan.inputs[at] for at in plan.other_inputs if at not in plan.unread)
        ends = (var for var in (*read, *plan.outputs) if var.shape and var.is_array)
        return [var.nbytes(self.sizes.rank) for var in ends]
