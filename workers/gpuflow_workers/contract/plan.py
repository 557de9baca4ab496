"""The contract between the compiler and the workers: frozen, picklable data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from .ir import Equation, Var
from .ops.calls import Call, Feed, Tap
from .splits import Split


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
    """Vectors that it reads or writes past the cache."""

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

    @property
    def reads(self) -> tuple[Var, ...]:
        own = {equation.result.id for equation in self.equations}
        args = {arg.id: arg for equation in self.equations for arg in equation.args}
        return tuple(arg for arg in args.values() if arg.id not in own)

    @property
    def writes(self) -> tuple[Var, ...]:
        return self.stored


@dataclass(frozen=True)
class UserKernel:
    """One `Launch`."""

    equation: Equation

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

    members: tuple[Kernel | UserKernel, ...]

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


DeviceStep = Kernel | UserKernel | Merged | Transfer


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
    """Steps that need no word from the host. It starts and ends on stream 0."""

    steps: tuple[Placed, ...]

    def is_capturable(self, with_transfers: bool) -> bool:
        return with_transfers or not any(isinstance(p.step, Transfer) for p in self.steps)


@dataclass(frozen=True)
class HostCall:
    """A step that the host drives, unless `status` says that a check has failed."""

    op: Call
    status: Var | None
    args: tuple[Var, ...]
    results: tuple[Var, ...]


@dataclass(frozen=True)
class Repeat:
    """Runs `body` while `go` is true. Each iteration ends by trading each pair in `swaps`."""

    body: "Block"
    go: Var
    swaps: tuple[tuple[int, int], ...]
    run_length: int
    """Iterations in a replayed run. It is even, so a run leaves every pair as it found it."""
    path: tuple[int, ...]
    """Where the loop is in its program, if that can be resumed from a checkpoint."""
    state: tuple[Var, ...]
    captured: tuple[Var, ...]
    gauges: Mapping[str, Var]
    """By name, the scalars of the state that tell how far the loop has come."""
    seconds: float
    """A rough guess of an iteration on a GPU."""

    def is_replayable(self, with_transfers: bool) -> bool:
        first, *rest = self.body
        return not rest and isinstance(first, Segment) and first.is_capturable(with_transfers)


Block = tuple[Segment | HostCall | Repeat, ...]


@dataclass(frozen=True)
class Plan:
    key: str
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    body: Block
    buffers: tuple[Var, ...]
    """For each buffer, a variable of the type that it holds. The inputs come first."""
    buffer_of: Mapping[int, int]
    """The buffer of each variable that reaches memory, by the variable's id."""

    @cached_property
    def calls(self) -> tuple[HostCall, ...]:
        """Those in loops too."""
        return tuple(item for item in _items_of(self.body) if isinstance(item, HostCall))

    @cached_property
    def ports(self) -> dict[int, HostCall]:
        """Its feeds and taps, by the position of the port among the inputs."""
        calls = (call for call in self.calls if isinstance(call.op, Feed | Tap))
        return {self.buffer_of[call.args[0].id]: call for call in calls}

    @cached_property
    def other_inputs(self) -> tuple[int, ...]:
        """The positions of those that are not scalars, which are often the few."""
        return tuple(at for at, var in enumerate(self.inputs) if not var.is_scalar)

    @cached_property
    def has_loops(self) -> bool:
        return any(loops_of(self.body))


def loops_of(block: Block) -> Iterator[Repeat]:
    for item in block:
        if isinstance(item, Repeat):
            yield item
            yield from loops_of(item.body)


def _items_of(block: Block) -> Iterator[Segment | HostCall]:
    """Those of nested loops too."""
    for item in block:
        yield from _items_of(item.body) if isinstance(item, Repeat) else [item]


def segments_of(block: Block) -> Iterator[Segment]:
    return (item for item in _items_of(block) if isinstance(item, Segment))


def steps_of(block: Block) -> Iterator[DeviceStep]:
    return (placed.step for segment in segments_of(block) for placed in segment.steps)
