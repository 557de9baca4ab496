"""The kernel merger: independent kernels of different lengths in one launch."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ..codegen.ctext.merging import merge
from ..codegen.ctext.source import Routine, Word
from ..contract.errors import InputError
from ..devices.local import local_device
from ..devices.stop_word import StopWord
from ..language.claims import CLAIM
from ..language.faults import FAULT_WORDS, assertion, raise_fault
from ..language.ir import Function
from ..language.over import Over, Use
from ..language.typed import TypedFunction

_CAPTURED: "set[_Launch]" = set()
"""Captured launches stay alive, since CUDA graphs use their tables for an unknown time."""


class Memory(Protocol):
    """What a launch keeps on its device: the merger's own, or a part of a plan's."""

    def constant(self, words: Any) -> Word:
        """Puts a table on the device, and returns its address."""


class Member:
    """A kernel with its size and its arguments, from `kernel.over(size, *args)`."""

    def __init__(self, function: Function, size: int, args: Sequence[Any]) -> None:
        self._over = Over(function, size, args)
        self.size = self._over.size

    def compute(self) -> None:
        """Launches it by itself."""
        merger = KernelMerger()
        merger.add(self)
        merger.compute()


@dataclass(frozen=True)
class PlanMember:
    """A kernel that a worker has written. Its size and its arguments may be late."""

    written: Routine
    size: Any
    uses: Mapping[int, Use] = field(default_factory=dict)
    """Empty, since the compiler has already made sure that members share no buffer."""
    gpus: frozenset[int | None] = frozenset()

    def routine(self, memory: Memory) -> Routine:
        return self.written


class KernelMerger:
    """Runs several kernels in one launch, in any order, and in place on their arrays.

    Each member is a `kernel.over(size, *args)`, and `len(merger)` is their number. Arguments are
    numbers, whose values are fixed by `over`, and arrays of 1 to 3 dimensions with any strides.
    CuPy arrays run on their GPU, on the current stream, and NumPy arrays on the CPU.

    >>> @gf.kernel
    ... def fill(i, a, value):
    ...     a[i] = value
    >>> a, b, merger = np.zeros(3), np.zeros(2), gf.KernelMerger()
    >>> merger.add(fill.over(3, a, 1.0))
    >>> merger.add(fill.over(2, b, 2.0))
    >>> merger.compute()
    >>> a, b
    (array([1., 1., 1.]), array([2., 2.]))
    """

    def __init__(self) -> None:
        self._members: list[Over | PlanMember] = []
        self._launch: _Launch | None = None

    def __len__(self) -> int:
        return len(self._members)

    @property
    def size(self) -> int:
        """The sum of the members' sizes."""
        return sum(member.size for member in self._members)

    @property
    def source(self) -> str:
        """The generated code."""
        return self._ready().source

    def add(self, member: "Member | PlanMember | KernelMerger", *, disjoint: bool = False) -> None:
        """Adds `kernel.over(size, *args)`, or the members that another merger has now.

        A member is refused if it writes memory that an earlier one uses, or uses memory that an
        earlier one writes. Arrays are compared cell by cell, so two columns of one array are fine.
        If the arrays overlap but the kernels touch different cells, say `disjoint=True`.
        """
        if isinstance(member, KernelMerger):
            added = list(member._members)
        elif isinstance(member, Member | PlanMember):
            added = [member._over if isinstance(member, Member) else member]
        else:
            raise InputError(f"add kernel.over(size, ...) or a KernelMerger, not {member!r}")
        _common_gpu(self._members + added)
        for mine, theirs, position in () if disjoint else self._conflicts(added):
            raise InputError(
                f"{mine.name} shares memory with {theirs.name} (member {position}), and one "
                "writes it, but members have no order; if they touch different cells, say "
                "add(..., disjoint=True)"
            )
        self._members += added
        self._launch = None

    def _conflicts(self, added: list[Over | PlanMember]) -> Iterator[tuple[Use, Use, int]]:
        for mine in (use for member in added for use in member.uses.values()):
            for position, earlier in enumerate(self._members):
                theirs = earlier.uses.values()
                yield from ((mine, use, position) for use in theirs if mine.conflicts(use))

    def clear(self) -> None:
        """Removes all members."""
        self._members, self._launch = [], None

    def link(self, memory: Any) -> Routine:
        """Returns the members as one kernel, whose table of arguments is placed in `memory`.

        `setup` calls it with the merger's own memory. An engine's worker calls it with its plan's,
        and launches the kernel itself. With no members it raises `gf.InputError`.
        """
        if not self._members:
            raise InputError("the merger has no members; add() some first")
        routines = [member.routine(memory) for member in self._members]
        return merge(routines, self.size, memory.constant) if routines[1:] else routines[0]

    def setup(self) -> None:
        """Generates and compiles the kernel, and puts the table of arguments on the device."""
        launch = _Launch([member for member in self._members if isinstance(member, Over)])
        launch.load(self.link(launch))
        self._launch = launch

    def _ready(self) -> "_Launch":
        if not self._launch:
            self.setup()
        assert self._launch
        return self._launch

    def compute(self) -> None:
        """Runs all members in one launch, first calling `setup` if they have changed.

        On a GPU it returns without waiting, unless a member needs a check as it runs or has a loop
        that may be long. Then it waits, so that it can raise the error and Ctrl-C can stop it.

        Once the merger is set up, this call can be captured in a CUDA graph, which goes on running
        the members of that time. No Python runs when the graph is launched, so its kernel cannot be
        stopped. A failed check there still touches no memory, but ends in a CUDA device assertion:
        it prints your line, and later CUDA calls in the process fail.
        """
        self._ready().run()


class _Launch:
    """The merged kernel of users' members, and its memory."""

    def __init__(self, overs: Sequence[Over]) -> None:
        self.device = device = local_device("cpu" if _common_gpu(overs) is None else "cuda")
        self.streams: set[Any] = set()
        self.sites: dict[TypedFunction, set[int]] = {}
        """The sites at which each kernel may fail."""
        self.fault: Any = None
        self.claims: Any = None
        self.fault_at = self._claims_at = 0
        self._stop_word = StopWord(device) if any(over.polls for over in overs) else None
        self.stop_at = self._stop_word.address if self._stop_word else 0
        self._tables: list[Any] = []
        for over in overs:
            if over.may_fail or over.polls:
                self.sites.setdefault(over.typed, set()).update(over.sites())
        if self.sites:
            self.fault_at = self.constant(np.zeros(FAULT_WORDS, np.int64))
            self.fault = self._tables[-1]
        if words := sum(over.claim_words for over in overs):
            with device.borrowed():
                self.claims = device.empty(words, CLAIM)
            self._claims_at = device.address(self.claims)

    def constant(self, words: np.ndarray) -> int:
        with self.device.borrowed():
            self._tables.append(self.device.to_device(words))
        return self.device.address(self._tables[-1])

    def take_claims(self, words: int) -> int:
        address = self._claims_at
        self._claims_at += words * CLAIM.itemsize
        return address

    def load(self, routine: Routine) -> None:
        self.routine = routine
        self.device.load([routine.code])
        if self._tables:
            weakref.finalize(self, self.device.outlast, self.streams).atexit = False

    @property
    def source(self) -> str:
        return self.device.render(self.routine.code)

    def run(self) -> None:
        device, stream = self.device, self.device.current_stream()
        self.streams.add(stream)
        if self.claims is not None:
            self.claims.fill(0)
        device.metrics.launches += 1
        if not device.is_host and stream.is_capturing():
            self._launch(self.routine, stream)
            _CAPTURED.add(self)
            if any(self.sites.values()):
                self._launch(self._assertion, stream)
        elif self.sites:
            self._run_to_the_end(stream)
        else:
            self._launch(self.routine, stream)

    def _run_to_the_end(self, stream: Any) -> None:
        """Launches and waits. After a fault or an interrupt, it resets so that it can run again."""
        try:
            with self._stop_word.armed() if self._stop_word else nullcontext():
                self._launch(self.routine, stream)
                words = self.fault if self.device.is_host else self.fault.get(stream)
            raise_fault(words, self.sites)
        except BaseException:
            self.fault.fill(0)
            stream.synchronize()
            if self._stop_word:  # a graph that has captured this launch reads it too
                self._stop_word.clear()
            raise

    def _launch(self, routine: Routine, stream: Any) -> None:
        self.device.launch(routine, (0, 0, *routine.arguments), stream)

    @cached_property
    def _assertion(self) -> Routine:
        """A kernel that turns a fault into a device assertion, since no Python runs in a graph."""
        routine = assertion(self.sites, self.fault_at)
        self.device.load([routine.code])
        return routine


def _common_gpu(members: Sequence[Over | PlanMember]) -> int | None:
    places: set[int | None] = set().union(*(member.gpus for member in members))
    if len(places) > 1:
        raise InputError("the arrays of one launch must all be NumPy's, or all be on one GPU")
    if places <= {None}:
        return None
    import cupy

    if (gpu := places.pop()) != cupy.cuda.runtime.getDevice():
        raise InputError(f"the arrays are on GPU {gpu}, which is not CuPy's current one")
    return gpu
