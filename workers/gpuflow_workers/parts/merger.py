"""The kernel merger: independent kernels of different lengths in one launch."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..codegen.ctext.merging import merge
from ..codegen.ctext.source import Routine
from ..contract.errors import InputError
from ..devices.base import Device
from ..devices.local import local_device
from ..language.claims import CLAIM
from ..language.faults import FAULT_WORDS, assertion, raise_fault
from ..language.ir import Function
from ..language.over import Over, Use
from ..language.typed import TypedFunction

_CAPTURED: "set[_Launch]" = set()
"""A CUDA graph holds the addresses of their tables, and nothing says when it is dropped."""


class Member:
    """A kernel with its size and its arguments, from `kernel.over(size, *args)`."""

    def __init__(self, function: Function, size: int, args: Sequence[Any]) -> None:
        self._over = Over(function, size, args)
        self.size = self._over.size

    def compute(self) -> None:
        """Launches it by itself."""
        _Launch.of([self]).run()


class KernelMerger:
    """Runs its members in one launch, in no order, and in place on their arrays.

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
        self._members: list[Member] = []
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

    def add(self, member: "Member | KernelMerger", *, disjoint: bool = False) -> None:
        """Adds `kernel.over(size, *args)`, or the members that another merger has now.

        One that writes an array that an earlier member uses, or the reverse, is refused, unless
        `disjoint` states that they touch different cells.
        """
        if not isinstance(member, Member | KernelMerger):
            raise InputError(f"add kernel.over(size, ...) or a KernelMerger, not {member!r}")
        added = list(member._members) if isinstance(member, KernelMerger) else [member]
        _common_device(self._members + added)
        for mine, theirs, position in () if disjoint else self._conflicts(added):
            raise InputError(
                f"{mine.name} shares memory with {theirs.name} (member {position}), and one "
                "writes it, but members have no order; if they touch different cells, say "
                "add(..., disjoint=True)"
            )
        self._members += added
        self._launch = None

    def _conflicts(self, added: list[Member]) -> Iterator[tuple[Use, Use, int]]:
        for mine in (use for member in added for use in member._over.uses.values()):
            for position, earlier in enumerate(self._members):
                theirs = earlier._over.uses.values()
                yield from ((mine, use, position) for use in theirs if mine.conflicts(use))

    def clear(self) -> None:
        """Removes all members."""
        self._members, self._launch = [], None

    def setup(self) -> None:
        """Generates and compiles the kernel, and puts the table of arguments on the device."""
        if not self._members:
            raise InputError("the merger has no members; add() some first")
        self._launch = _Launch.of(self._members)

    def _ready(self) -> "_Launch":
        if not self._launch:
            self.setup()
        assert self._launch
        return self._launch

    def compute(self) -> None:
        """Launches the members. It sets up first if they have changed.

        On a GPU it waits only if a member has a check that could not be proved to pass.
        """
        self._ready().run()


@dataclass(frozen=True, eq=False)
class _Launch:
    device: Device
    routine: Routine
    sites: dict[TypedFunction, set[int]]
    """Where its kernels may fail."""
    fault: Any
    """None if they cannot."""
    claims: Any
    """None if no cell needs one."""
    tables: list[Any]
    streams: set[Any] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self.tables:
            weakref.finalize(self, self.device.outlast, self.streams).atexit = False

    @classmethod
    def of(cls, members: Sequence[Member]) -> "_Launch":
        device = _common_device(members)
        tables: list[Any] = []

        def constant(host: np.ndarray) -> int:
            with device.borrowed():
                tables.append(device.to_device(host))
            return device.address(tables[-1])

        overs = [member._over for member in members]
        sites: dict[TypedFunction, set[int]] = {}
        for over in overs:
            if over.may_fail:
                sites.setdefault(over.typed, set()).update(over.sites())
        fault_at = constant(np.zeros(FAULT_WORDS, np.int64)) if sites else 0
        fault, claims, claims_at = tables[0] if sites else None, None, 0
        if words := sum(over.claim_words for over in overs):
            with device.borrowed():
                claims = device.empty(words, CLAIM)
            claims_at = device.address(claims)
            tables.append(claims)
        routines = []
        for over in overs:
            routines.append(over.routine(device, fault_at, claims_at))
            claims_at += over.claim_words * CLAIM.itemsize
        rows = sum(over.size for over in overs)
        routine = merge(routines, rows, constant) if len(routines) > 1 else routines[0]
        device.load([routine.code])
        return cls(device, routine, sites, fault, claims, tables)

    @property
    def source(self) -> str:
        return self.device.render(self.routine.code)

    def run(self) -> None:
        device, stream = self.device, self.device.current_stream()
        self.streams.add(stream)
        if self.claims is not None:
            self.claims.fill(0)
        self._launch(self.routine, stream)
        device.metrics.launches += 1
        if not device.is_host and stream.is_capturing():
            _CAPTURED.add(self)
            if self.sites:
                self._launch(self._assertion, stream)
        elif self.sites:
            words = self.fault.copy() if device.is_host else self.fault.get(stream)
            if words[0]:
                self.fault.fill(0)
                stream.synchronize()
                raise_fault(words, self.sites)

    def _launch(self, routine: Routine, stream: Any) -> None:
        self.device.launch(routine, (0, 0, *routine.arguments), stream)

    @cached_property
    def _assertion(self) -> Routine:
        """No Python runs when a graph is launched, so only CUDA itself can report its fault."""
        routine = assertion(self.sites, self.device.address(self.fault))
        self.device.load([routine.code])
        return routine


def _common_device(members: Sequence[Member]) -> Device:
    places = set().union(*(member._over.gpus for member in members))
    if len(places) > 1:
        raise InputError("the arrays of one launch must all be NumPy's, or all be on one GPU")
    if places <= {None}:
        return local_device("cpu")
    import cupy

    if places != {cupy.cuda.runtime.getDevice()}:
        raise InputError(f"the arrays are on GPU {places.pop()}, which is not CuPy's current one")
    return local_device("cuda")
