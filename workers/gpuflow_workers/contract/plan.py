"""What the compiler makes and the workers run: frozen, picklable data that serves every size."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from .analyses import Analysis, RowIds
from .ir import Equation, StandaloneOp, Var
from .ops.calls import Call, Tap
from .sizes import NO_SIZES, Sizes
from .splits import MOST_ROWS, Split

KEPT_PLANS = 128
"""The capacity of each cache of plans, or of what is made from them."""
# A run should outlast the host's turn between runs. A longer one wastes launches when it ends.
_RUN_SECONDS = 500e-6
_LONGEST_RUN = 32
_BYTES_PER_SECOND = 3e12


@dataclass(frozen=True)
class Kernel:
    """One launch, in three parts, any of which may be empty.

    Every thread computes the scalars of the `head`. All threads then `sweep` the rank's rows.
    One block runs the `tail`, which is the work on replicated values.
    """

    head: tuple[Equation, ...]
    sweep: tuple[Equation, ...]
    tail: tuple[Equation, ...]
    stored: tuple[Var, ...]
    """The results that reach memory."""
    halt: Var | None = None
    """A scalar that, when false, makes this iteration the last of its replayed run."""
    uncached: frozenset[Var] = frozenset()
    """The vectors that it reads or writes without keeping them in the cache."""

    @property
    def split(self) -> Split | None:
        return self.sweep[0].rows.split if self.sweep and self.sweep[0].rows else None

    @property
    def tail_waits(self) -> bool:
        """Whether the tail's block is the last to finish, and completes the sweep's reductions."""
        return any(e.crosses_rows and not e.result.per_block for e in self.sweep)

    @property
    def equations(self) -> tuple[Equation, ...]:
        return self.head + self.sweep + self.tail

    @cached_property
    def reads(self) -> tuple[Var, ...]:
        own = {equation.result.id for equation in self.equations}
        args = {arg.id: arg for equation in self.equations for arg in equation.args}
        return tuple(arg for arg in args.values() if arg.id not in own)

    @property
    def writes(self) -> tuple[Var, ...]:
        return self.stored


@dataclass(frozen=True)
class Standalone:
    """An operation that has kernels of its own."""

    equation: Equation

    @property
    def op(self) -> StandaloneOp:
        assert isinstance(self.equation.op, StandaloneOp)
        return self.equation.op

    @property
    def split(self) -> Split | None:
        return self.writes[0].split

    @property
    def equations(self) -> tuple[Equation, ...]:
        return (self.equation,)

    @property
    def reads(self) -> tuple[Var, ...]:
        return self.equation.args

    @property
    def writes(self) -> tuple[Var, ...]:
        return self.equation.results


@dataclass(frozen=True)
class Merged:
    """Independent kernels in one launch."""

    members: tuple[Kernel | Standalone, ...]

    @property
    def equations(self) -> tuple[Equation, ...]:
        return tuple(equation for member in self.members for equation in member.equations)

    @property
    def reads(self) -> tuple[Var, ...]:
        return tuple(var for member in self.members for var in member.reads)

    @property
    def writes(self) -> tuple[Var, ...]:
        return tuple(var for member in self.members for var in member.writes)


@dataclass(frozen=True)
class Transfer:
    """Equations that send rows or partial results between ranks, all in one exchange."""

    equations: tuple[Equation, ...]

    @property
    def reads(self) -> tuple[Var, ...]:
        return tuple(arg for equation in self.equations for arg in equation.args)

    @property
    def writes(self) -> tuple[Var, ...]:
        return tuple(equation.result for equation in self.equations)


DeviceStep = Kernel | Standalone | Merged | Transfer


@dataclass(frozen=True)
class Placed:
    """A step on a stream, after the steps of its segment at the positions in `after`."""

    step: DeviceStep
    stream: int
    after: tuple[int, ...]
    beside: int | None = None
    """The position of a transfer that brings a halo. The kernel starts before that has arrived."""


@dataclass(frozen=True)
class Segment:
    """Steps that run without the host. A segment starts and ends on stream 0."""

    steps: tuple[Placed, ...]

    @cached_property
    def side_streams(self) -> list[int]:
        return sorted({placed.stream for placed in self.steps} - {0})

    @cached_property
    def awaited(self) -> set[int | None]:
        """The positions of the steps that others wait for."""
        return {index for placed in self.steps for index in (*placed.after, placed.beside)}

    @cached_property
    def has_transfers(self) -> bool:
        return any(isinstance(placed.step, Transfer) for placed in self.steps)

    def is_capturable(self, with_transfers: bool) -> bool:
        return with_transfers or not self.has_transfers


@dataclass(frozen=True)
class HostCall:
    """A step that the host drives, unless `status` says that a check has failed."""

    op: Call
    status: Var | None
    args: tuple[Var, ...]
    results: tuple[Var, ...]

    @property
    def reads(self) -> tuple[Var, ...]:
        return (*self.args, self.status) if self.status else self.args

    @property
    def writes(self) -> tuple[Var, ...]:
        return self.results

    @property
    def carried(self) -> tuple[Var, ...]:
        """What passes through the port of a feed or a tap."""
        return self.args[1 + self.op.conditional :] if isinstance(self.op, Tap) else self.results


@dataclass(frozen=True)
class Repeat:
    """Runs `body` while `go` is true. Each iteration ends by swapping the buffers in `swaps`."""

    body: "Block"
    go: Var
    swaps: tuple[tuple[int, int], ...]
    path: tuple[int, ...]
    """Where the loop is in its program, if that can be resumed from a checkpoint."""
    state: tuple[Var, ...]
    captured: tuple[Var, ...]
    gauges: Mapping[str, Var]
    """By name, the scalars of the state that tell how far the loop has come."""
    latency: float
    traffic: tuple[int, ...]
    """An iteration on a GPU takes roughly `latency`, and moves these bytes over all ranks."""

    def seconds(self, sizes: Sizes) -> float:
        return self.latency + sum(map(sizes.extent, self.traffic)) / sizes.ranks / _BYTES_PER_SECOND

    def is_replayable(self, with_transfers: bool) -> bool:
        first, *rest = self.body
        return not rest and isinstance(first, Segment) and first.is_capturable(with_transfers)


Block = tuple[Segment | HostCall | Repeat, ...]


@dataclass
class Plan:
    """A compiled program, whose sizes are names. `at` gives a plan that can run."""

    key: str
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    body: Block
    buffers: tuple[Var, ...]
    """For each buffer, a variable of the type that it holds. The inputs come first."""
    buffer_of: Mapping[int, int]
    """The buffer of each variable that reaches memory, by the variable's id."""
    sizes: Sizes = NO_SIZES

    def __post_init__(self) -> None:
        items, steps = list(_items_of(self.body)), list(steps_of(self.body))
        self.calls = tuple(item for item in items if isinstance(item, HostCall))
        """Its host calls, including those in loops."""
        self.ports = {self.buffer_of[c.args[0].id]: c for c in self.calls if c.op.has_effect}
        """Its feeds and taps, by the position of the port among the inputs."""
        self.other_inputs = tuple(at for at, var in enumerate(self.inputs) if not var.is_scalar)
        """The positions of the inputs that are not scalars, which are often the minority."""
        read = [*self.outputs, *(var for step in (*steps, *self.calls) for var in step.reads)]
        self.unread = frozenset(self.other_inputs) - {self.buffer_of[var.id] for var in read}
        """The positions of the inputs that only analyses use, which need not be on the device."""
        self.loops = tuple(loops_of(self.body))
        self.has_loops = bool(self.loops)
        equations = [equation for step in steps for equation in step.equations]
        splits = [e.rows.split for e in equations if e.rows]
        self.splits = _distinct([*splits, *(var.split for var in self.buffers)])
        made = *self.buffers[len(self.inputs) :], *self.outputs
        scattered = (var for s in steps if isinstance(s, Standalone) for var in s.reads)
        self._worked_on = _distinct([*splits, *(var.split for var in (*made, *scattered))])
        analyses = [equation.op.analysis for equation in equations]
        analyses += [RowIds(split) for split in self.splits if split.order]
        self.analyses: tuple[Analysis, ...] = tuple(filter(None, dict.fromkeys(analyses)))

    def at(self, sizes: Sizes) -> "Plan":
        """The plan with true sizes in its inputs and outputs. `sizes.var` gives the others'."""
        if max(sizes.numbers, default=0) > MOST_ROWS:
            self._require_within_limit(sizes)
        inputs = tuple(map(sizes.var, self.buffers[: len(self.inputs)]))
        return self.with_ends(inputs, tuple(map(sizes.var, self.outputs)), sizes)

    def with_ends(self, inputs: tuple[Var, ...], outputs: tuple[Var, ...], sizes: Sizes) -> "Plan":
        """A shallow copy with other inputs, outputs and sizes."""
        plan = object.__new__(Plan)
        vars(plan).update(vars(self), inputs=inputs, outputs=outputs, sizes=sizes)
        return plan

    def _require_within_limit(self, sizes: Sizes) -> None:
        """Raises if an array has too many rows on a rank.

        A matrix's values are exempt, if only products and row sums read them.
        """
        for split in self._worked_on:
            with suppress(KeyError):  # the rows of an exchange are counted where it is planned
                sizes.split(split).require_within_limit()
        for var in self.buffers:
            if var.is_array and var.shape and not var.split:
                Split((max(map(sizes.extent, var.shape)),)).require_within_limit()


def _distinct(splits: Iterable[Split | None]) -> tuple[Split, ...]:
    return tuple(filter(None, dict.fromkeys(splits)))


def run_length(seconds: float) -> int:
    """The iterations in a replayed run: an even number, so that swapped buffers end in place."""
    return 2 * max(1, min(int(_RUN_SECONDS / seconds), _LONGEST_RUN) // 2)


def loops_of(block: Block) -> Iterator[Repeat]:
    for item in block:
        if isinstance(item, Repeat):
            yield item
            yield from loops_of(item.body)


def _items_of(block: Block) -> Iterator[Segment | HostCall]:
    """Yields a block's segments and host calls, including those of nested loops."""
    for item in block:
        yield from _items_of(item.body) if isinstance(item, Repeat) else [item]


def segments_of(block: Block) -> Iterator[Segment]:
    return (item for item in _items_of(block) if isinstance(item, Segment))


def steps_of(block: Block) -> Iterator[DeviceStep]:
    return (placed.step for segment in segments_of(block) for placed in segment.steps)
